import contextlib
import sys
from collections.abc import Generator
from typing import Any

import pytest

from .._compat import pytest_api
from ..errors import Misuse, StartError
from ..launch import torchrun_env
from ..launch.local import LocalLaunchers
from ..launch.workspace import Workspace, WorkspaceMaker
from ..marks import gates, marker, shared
from ..marks.options import SETTINGS
from ..protocol.orders import Seat, Startup
from ..session_state.finish_hooks import FinishHook
from ..session_state.transfer import Receiver
from ..unpatched import unpatched
from ..verdict.decision import refusal
from ..verdict.machine import CLEAN_UP_SECONDS
from . import garbage, kept_ranks, reporting, requirements
from .console import Console
from .marked_item import MarkedItem
from .pools import Pools
from .reruns import Reruns

_MARKED = pytest.StashKey[MarkedItem]()


class Controller:
    """The plugin that a run has once it needs ranks. It owns them between tests."""

    def __init__(self, config: pytest.Config, environment: dict[str, str], path: list[str]) -> None:
        """`environment` and `path` are as they were when the session started."""
        self._config, settings = config, config.stash[SETTINGS]
        self.finish_hooks: list[FinishHook] = []
        self._receiver: Receiver | None = None
        self._next_item: pytest.Item | None = None
        self._past: set[str] = set()
        self.workspace_maker = WorkspaceMaker(config, environment, path)
        self.launchers = LocalLaunchers(settings, self._make_workspace)
        self.pools = Pools(settings, self.launchers, Console(config, self.launchers.notes))
        config.pluginmanager.register(self.pools.launches)
        config.pluginmanager.register(Reruns(self.pools.launches))
        config.add_cleanup(self.pools.close)

    def warm_up(self) -> None:
        """Begins to start the templates. If that fails, the first test says why."""
        if not torchrun_env.launch():
            with contextlib.suppress(OSError, StartError):
                self.launchers.warm_up(Startup(), [Seat(0), Seat(1)])

    def take_over(self, item: Any) -> MarkedItem | None:
        """Before the setup of any item that uses ranks."""
        self._receiver = Receiver(self.finish_hooks, item.session, self._past)
        is_due = marker.is_ranked(item) and not self._config.getoption("setupplan", False)
        if is_due and _MARKED not in item.stash:
            item.stash[_MARKED] = MarkedItem(item, self.pools)
        if marked := item.stash.get(_MARKED, None):
            marked.next_item = self._next_item
        return marked  # type: ignore[no-any-return]

    def admit(self, item: pytest.Item) -> None:
        """Skip the item if this machine cannot run it, or refuse it if it is written wrongly."""
        __tracebackhide__ = True
        is_marked = _MARKED in item.stash
        try:
            shared.check(item, is_ranked=is_marked)
            if is_marked or gates.are_on(item):
                case = marker.case_of(item) if marker.is_ranked(item) else None
                requirements.skip_if_lacking(item, case)
        except (Misuse, StartError) as error:
            if is_marked:
                reporting.end_phase(item, refusal(str(error)))
            pytest_api.forget_xfail(item)
            raise pytest.fail.Exception(f"{item.nodeid}: {error}", pytrace=False) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        if not session.config.option.collectonly and all(map(marker.is_ranked, session.items)):
            garbage.ignore_what_exists()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, nextitem: pytest.Item | None) -> Generator[None, Any, Any]:
        self._next_item = nextitem
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: Any, nextitem: pytest.Item | None) -> Generator[None]:
        __tracebackhide__ = True
        if _MARKED in item.stash:
            item.stash[_MARKED].next_item = nextitem
        try:
            return (yield)
        finally:
            if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
                self._tidy(item, is_last=nextitem is None)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, Any]:
        """The innermost wrapper, so that other plugins see the verdict in the report."""
        report = yield
        wants_debugger = any(self._config.getoption(name, False) for name in ("usepdb", "trace"))
        if reporting.amend(item, call, report) and wants_debugger:
            # pdb would open in the runner's frames, where there is nothing to see.
            call.excinfo = None
        if call.when == "teardown":
            receiver, self._receiver = self._receiver, None
            if changes := item.stash.get(reporting.STATE_CHANGES, None):
                # Kept ranks may end in the teardown of a test that is not theirs.
                receiver = receiver or Receiver(self.finish_hooks, item.session, self._past)
                self.pools.problems += receiver.merge(changes)
                changes.clear()
            self._past.add(item.nodeid)
            if self.pools.problems:
                reporting.add_problems(item, report, self.pools.problems)
                self.pools.problems.clear()
        if self.pools.notes:
            report.c10d_notes = self.pools.notes.copy()
            self.pools.notes.clear()
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Ranks are left only if the run was cut short."""
        self.pools.patience = min(self.pools.patience, CLEAN_UP_SECONDS)
        # A second Ctrl-C ends them at once, and the summary still follows.
        with contextlib.suppress(KeyboardInterrupt):
            self._tidy(session, is_last=True, seconds=self.pools.patience)
        if self.pools.problems:
            print("", *self.pools.problems, sep="\nc10d: ", file=sys.stderr)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _tidy(
        self, node: pytest.Item | pytest.Session, *, is_last: bool, seconds: float | None = None
    ) -> None:
        try:
            if self.pools.patience:
                kept_ranks.retire(node, self.pools, everything=is_last, seconds=seconds)
        except KeyboardInterrupt:
            self.pools.patience = 0
            raise
        finally:
            if is_last:
                with unpatched():
                    self.pools.close()

    def _make_workspace(self) -> Workspace:
        leader, maker = self.pools.leader, self.workspace_maker
        return leader.make_workspace(maker) if leader else maker.make()
