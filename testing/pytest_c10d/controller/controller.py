"""The plugin that takes over the tests that use ranks, and ends the ranks with the session."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

import pytest

from .._compat import pytest_api
from ..errors import Misuse, StartError
from ..launch import torchrun_env
from ..launch.local import LocalLauncher
from ..launch.workspace import Workspace, WorkspaceMaker
from ..marks import gates, marker, shared
from ..marks.body import names_of
from ..marks.options import SETTINGS
from ..protocol.orders import Seat, Selection
from ..protocol.remarks import remark
from ..session_state.receiver import Receiver
from ..unpatched import unpatched
from ..verdict import run
from ..verdict.decision import refusal
from ..verdict.machine import CLEAN_UP_SECONDS
from .admission import requirements
from .processes.jobs import EarlyVariables
from .processes.pools import Pools
from .running import kept_ranks
from .running.marked_item import MarkedItem
from .shaking.loop import ShakingLoop
from .telling import reporting
from .telling.console import Console

_MARKED = pytest.StashKey[MarkedItem]()


class Controller:
    """The plugin that is registered once a run needs ranks. It owns the ranks between tests."""

    _largest_world = 0

    def __init__(
        self,
        config: pytest.Config,
        environment: dict[str, str],
        path: list[str],
        set_while_collecting: Callable[[], Mapping[str, str]],
    ) -> None:
        """Takes the variables (`environment`) and the `sys.path` of the session's start."""
        self._config = config
        settings = config.stash[SETTINGS]
        self.workspace_maker = WorkspaceMaker(config, environment, path)
        self._launcher = LocalLauncher(settings, self._make_workspace)
        early = EarlyVariables(set_while_collecting, has_packages=bool(settings.preload))
        self.pools = Pools(self._launcher, Console(config, self._launcher.notes), early)
        config.pluginmanager.register(self.pools.launches)
        config.pluginmanager.register(ShakingLoop(self.pools.launches))
        config.add_cleanup(self.pools.close)

    def warm_up(self) -> None:
        """Begins to start the fork servers for two ranks.

        If that fails, the first test says why.
        """
        if not torchrun_env.launch():
            with contextlib.suppress(OSError, StartError):
                self._launcher.warm_up([Seat(0), Seat(1)])

    def mind_session_hooks(self, session: pytest.Session) -> None:
        """Starts to receive what ranks report about the state that the session's hooks read."""
        self._config.stash[reporting.RECEIVER] = Receiver(session)

    def keep_ranks_for(self, items: Iterable[pytest.Item]) -> None:
        """Chooses the tests that kept ranks will collect, and notes the largest world size."""
        ranked = list(filter(marker.is_ranked, items))
        self.pools.selection = Selection(None, names_of(ranked))
        # A worker of xdist may never get the largest world, and its cores are busy.
        if not (hasattr(self._config, "workerinput") or torchrun_env.launch()):
            self._largest_world = max(map(marker.size_of, ranked), default=0)

    def take_over(self, item: Any) -> MarkedItem | None:
        """Makes a ranked item run its phases on ranks, and returns the item's `MarkedItem`.

        Call it before the setup of any item that uses ranks. It returns None for an item that is
        not ranked itself, such as a user of `run_ranks`, and under `--setup-plan`.
        """
        if reporting.RECEIVER not in self._config.stash:
            self.mind_session_hooks(item.session)
        is_due = marker.is_ranked(item) and not self._config.getoption("setupplan", False)
        if is_due and _MARKED not in item.stash:
            item.stash[_MARKED] = MarkedItem(item, self.pools)
            with contextlib.suppress(OSError, StartError):
                self._launcher.warm_up_towards(self._largest_world)
        return item.stash.get(_MARKED, None)  # type: ignore[no-any-return]

    def admit(self, item: pytest.Item) -> None:
        """Skips the item if this machine cannot run it, or fails it if it is written wrongly."""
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
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        """Settles which session hooks to refuse, even in a run that is cut short.

        Once the session has begun to finish, it is too late to refuse a hook.
        """
        try:
            return (yield)
        finally:
            self._settle_session_hooks()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if receiver := self._config.stash.get(reporting.RECEIVER, None):
            receiver.begin_test(is_ranked=marker.is_ranked(item))
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        """Tells the item which test comes next, and afterwards ends the ranks that must go."""
        __tracebackhide__ = True
        if _MARKED in item.stash:
            item.stash[_MARKED].next_item = nextitem
        try:
            return (yield)
        finally:
            if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
                self._tidy(item, is_last=nextitem is None)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Writes the verdict, and any problems and notes of the pools, into the report.

        This wrapper is the innermost, so that other plugins see the verdict in the report.
        """
        report = yield
        wants_debugger = any(self._config.getoption(name, False) for name in ("usepdb", "trace"))
        if reporting.amend(item, call, report) and wants_debugger:
            # pdb would open in the runner's frames, where there is nothing to see.
            call.excinfo = None
        if call.when == "teardown" and self.pools.problems:
            earlier = report.longreprtext if report.failed else ""
            reporting.apply(run.of_problems(self.pools.problems, earlier), item, report)
            self.pools.problems.clear()
        if self.pools.notes:
            remark(report, notes=self.pools.notes.copy())
            self.pools.notes.clear()
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Ends any ranks that are left, and fails the run for problems that no test has reported.

        Ranks are left at this point only if the run was cut short.
        """
        # A second Ctrl-C ends the ranks at once, and the summary still follows.
        with contextlib.suppress(KeyboardInterrupt):
            self._tidy(session, is_last=True, seconds=CLEAN_UP_SECONDS)
        if self.pools.problems:
            print("", *self.pools.problems, sep="\nc10d: ", file=sys.stderr)
        reporting.fail_run(session, self.pools.problems)

    def _tidy(
        self, node: pytest.Item | pytest.Session, *, is_last: bool, seconds: float | None = None
    ) -> None:
        """Ends the kept ranks that cannot serve again, or all processes after the last test."""
        try:
            if self.pools.is_patient:
                kept_ranks.retire(node, self.pools, everything=is_last, seconds=seconds)
        except KeyboardInterrupt:
            self.pools.is_patient = False
            raise
        finally:
            if is_last:
                with unpatched():
                    self.pools.close()
                self._settle_session_hooks()

    def _settle_session_hooks(self) -> None:
        if receiver := self._config.stash.get(reporting.RECEIVER, None):
            self.pools.problems += receiver.settle()

    def _make_workspace(self) -> Workspace:
        leader = self.pools.leader
        maker = self.workspace_maker
        return leader.make_workspace(maker) if leader else maker.make()
