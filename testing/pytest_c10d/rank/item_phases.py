"""Takes an item through pytest's setup, call and teardown, in a rank."""

import dataclasses
import functools
from collections.abc import Callable

import pytest

from .._compat import pytest_api
from ..marks import bare
from ..marks.body import CollectedTests
from ..protocol.orders import RunPhase, TestKey, When
from ..protocol.reports import Report
from . import expecttest_accept, world
from .phases import PhaseRecorder


@dataclasses.dataclass
class ItemPhases:
    """The runner gives it two ways to run code: as a phase of the item, and unseen by plugins."""

    collected: CollectedTests
    recorder: PhaseRecorder
    run_as_a_phase: Callable[[pytest.Function, When, Callable[[], object]], pytest.CallInfo[None]]
    run_privately: Callable[[When, Callable[[], None]], Report]
    _is_set_up: bool = False
    """pytest's hooks have begun to set the item up, and not yet to tear it down."""

    def run(self, item: pytest.Function, order: RunPhase) -> Report:
        if order.is_whole:
            return self._run_whole(item)
        if order.phase != "teardown":
            return self._run_hooks(item, order.phase)
        return dataclasses.replace(self._tear_down(item, order.next_test), is_torn_down=True)

    def _run_whole(self, item: pytest.Function) -> Report:
        if not bare.is_bare(item):
            # It has a fixture or a hook that pytest's process has not.
            if (setup := self._run_hooks(item, "setup")).outcome == "passed":
                return self._run_hooks(item, "call")
            return dataclasses.replace(setup, phase="call")
        parameters = item.callspec.params if hasattr(item, "callspec") else {}

        def call() -> None:
            __tracebackhide__ = True
            with pytest_api.set_up_bare(item, {"world": world.current(), **parameters}):
                item.ihook.pytest_runtest_call(item=item)

        called = self.run_as_a_phase(item, "call", call)
        if called.excinfo is None and pytest_api.evaluated_xfail(item) is None:
            # No hook could make anything else of it.
            return Report("call", inline_values=expecttest_accept.take(), is_torn_down=True)
        report = self.recorder.report(item, called)
        return dataclasses.replace(report, is_torn_down=report.outcome == "passed")

    def _tear_down(self, item: pytest.Function, next_test: TestKey | None) -> Report:
        following = self.collected.items.get(next_test) if next_test else None
        if self._is_set_up:
            return self._run_hooks(item, "teardown", nextitem=following)
        # The fixtures of earlier tests may be due.
        session = self.collected.session
        return self.run_privately("teardown", lambda: pytest_api.tear_down_for(session, following))

    def _run_hooks(self, item: pytest.Function, when: When, **arguments: object) -> Report:
        self._is_set_up = when != "teardown"
        hook = getattr(item.ihook, f"pytest_runtest_{when}")
        call = self.run_as_a_phase(item, when, functools.partial(hook, item=item, **arguments))
        return self.recorder.report(item, call)
