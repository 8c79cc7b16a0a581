import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

from .._compat import pytest_api, torch_api
from ..launch.files import RankFiles
from ..marks import fingerprints
from ..marks.body import CollectedTests
from ..marks.marker import Case
from ..marks.options import SETTINGS
from ..protocol.orders import Job, Leave, Phase, RunPhase
from ..protocol.reports import Report
from ..session_state.finish_hooks import FinishHook
from ..session_state.transfer import Sender
from ..unpatched import unpatched
from . import ending, reporting, variables, warmup
from .debugger import Debugger
from .interruption import Interrupter
from .membership import Membership
from .phases import PhaseRecorder

if TYPE_CHECKING:
    from ..shake.shaker import Shaker
    from ..tracing.sampler import Sampler


class Runner:
    """Runs the phases of a rank's tests, and gives a report of each. It knows no channel."""

    job: Job
    interrupter: Interrupter
    imports: warmup.ImportWatch
    _case: Case
    _debugger: Debugger
    _early_error: Exception | None = None

    def __init__(
        self, collected: CollectedTests, membership: Membership, hooks: list[FinishHook]
    ) -> None:
        self._collected, self._membership, self._session = collected, membership, collected.session
        self.item: pytest.Item | None = None
        self.sampler: Sampler | None = None
        self._shaker: Shaker | None = None
        self.recorder, self._session_state = PhaseRecorder(), Sender(hooks)
        # Last, so that their hooks are the outermost.
        if hooks:
            self._session.config.pluginmanager.register(self._session_state)
        self._session.config.pluginmanager.register(self.recorder)

    def settle(self, files: RankFiles, interrupter: Interrupter, debugger: Debugger) -> None:
        """In the rank's own process, which may have been forked since this was made."""
        self.recorder.files, self.interrupter, self._debugger = files, interrupter, debugger
        self.imports = warmup.ImportWatch()
        pytest_api.move_base_temp(self._session.config, files.stem)
        _log_to(files.path("log"), self._session.config)
        if self._session.config.stash[SETTINGS].diagnose:
            # Now, while a rank that was forked ahead of its test has nothing else to do.
            self._trace()

    def load(self, job: Job) -> pytest.Item:
        variables.apply(job.env)
        item, self._case = job.body.load(self._collected)
        self.job, self.item = job, item
        self._debugger.rank, self._debugger.obstacle = job.rank, job.debugging.obstacle
        return item  # type: ignore[no-any-return]

    def meet_early(self, job: Job) -> None:
        try:
            self._enter(job, job.body.load(self._collected)[1])
        except Exception as error:
            self._early_error = error

    def join(self) -> Report:
        def join() -> None:
            __tracebackhide__ = True
            if self._early_error:
                raise self._early_error
            # Left from a test that the controller expected to come next.
            pytest_api.tear_down_for(self._session, self.item)
            self._enter(self.job, self._case)
            self._shake(self.job)

        assert self.item is not None
        own = self.item.stash.get(fingerprints.OWN_PARAMETERS, ())
        return dataclasses.replace(self._attempt("join", join), own_parameters=own)

    def run_phase(self, order: RunPhase) -> Report:
        item, debugging = self.item, self.job.debugging
        assert isinstance(item, pytest.Function)
        hook = getattr(item.ihook, f"pytest_runtest_{order.phase}")
        arguments: dict[str, object] = {"item": item}
        if order.phase == "teardown":
            arguments["nextitem"] = order.next_test and self._collected.items.get(order.next_test)
        if order.phase == "call" and debugging.at_start:
            item.obj = self._debugger.from_the_start(item.obj)
        self.recorder.begin(keep_exceptions=debugging.after_failure)

        def run() -> None:
            __tracebackhide__ = True
            if self._shaker:
                self._shaker.begin_phase()
            hook(**arguments)

        with self.sampler.watching_accesses() if self.sampler else contextlib.nullcontext():
            call: pytest.CallInfo[None] = pytest.CallInfo.from_call(
                lambda: self.interrupter.run(run), order.phase
            )
        if self._shaker:
            self._shaker.end_phase()
        self._debugger.end_stepping()
        self.interrupter.come_back()
        if order.phase == "call":
            self.imports.look()
        if self.sampler:
            self.sampler.end_phase()
        return self.with_notes(self.recorder.report(item, order.phase, call))

    def with_notes(self, report: Report) -> Report:
        is_about_joining = report.outcome == "stopped" or any(
            one.source != "test" for one in report.failures
        )
        return (
            dataclasses.replace(report, notes=self._membership.notes())
            if is_about_joining
            else report
        )

    def complete(self, teardown: Report) -> Report:
        """Adds what is known only once pytest's protocol has ended, such as the warnings."""
        assert self.item is not None
        return dataclasses.replace(
            self._with_leftovers(teardown),
            properties=reporting.plain_properties(self.item),
            imported=self.imports.take(has_setup=self._case.backend.setup is not None),
            group_intact=self._membership.group_is_intact(),
            group_calls=None if self.sampler else self._membership.group_calls(),
        )

    def leave(self, order: Leave) -> Report:
        def leave() -> None:
            __tracebackhide__ = True
            try:
                if order.exit:
                    pytest_api.tear_down_for(self._session, None)
            finally:
                if order.destroy and not self.job.body.is_a_program:
                    with unpatched():
                        self._membership.leave()
                        if not order.exit:
                            torch_api.forget_meshes()
            if order.exit and not order.is_failed and self.job.body.exits == "crash":
                # Less than the controller's limit, so that this message comes first.
                ending.settle(self._session.config, min(self.job.timeout, 0.8 * order.seconds))

        return self._with_leftovers(self._attempt("leave", leave) if self.item else Report("leave"))

    def _enter(self, job: Job, case: Case) -> None:
        __tracebackhide__ = True
        with unpatched(), contextlib.ExitStack() as stack:
            if job.trace:
                self._trace()
            if self.sampler:
                stack.enter_context(self.sampler.joining(job.rank, job.size, job.rules))
            self._membership.join(job, case)

    def _shake(self, job: Job) -> None:
        if self._shaker:
            self._shaker.close()
            self._shaker = None
        if job.shake and self.sampler:
            from ..shake.shaker import Shaker

            self._shaker = Shaker(job.shake, job.rank, job.size, self.sampler.tracer)

    def _with_leftovers(self, report: Report) -> Report:
        warnings, gathered = self.recorder.take_warnings(), self._session_state.take()
        return dataclasses.replace(report, warnings=warnings, gathered=gathered)

    def _attempt(self, phase: Phase, action: Callable[[], None]) -> Report:
        assert self.item is not None
        call: pytest.CallInfo[None] = pytest.CallInfo.from_call(
            lambda: self.interrupter.run(action), "setup" if phase == "join" else "teardown"
        )
        self.interrupter.come_back()
        return self.recorder.report_privately(self.item, phase, call)

    def _trace(self) -> None:
        if self.sampler is None and sys.modules["torch.distributed"].is_available():
            # It imports torch, which a template puts off until it is needed.
            from ..tracing.sampler import Sampler

            self.sampler = Sampler(self.recorder.files.path("trace"))


def _log_to(path: str, config: pytest.Config) -> None:
    """pytest keeps log records in memory, where they would die with a killed rank."""
    if found := pytest_api.log_formatter(config):
        formatter, level = found
        handler = logging.FileHandler(path, encoding="utf-8", errors="replace", delay=True)
        handler.setFormatter(formatter)
        handler.setLevel(level or logging.NOTSET)
        logging.getLogger().addHandler(handler)
