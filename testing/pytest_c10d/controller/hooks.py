import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import pytest

from .._compat import pytest_api
from ..backends import registry
from ..backends.backend import Backend
from ..diagnosis.tables import source_line
from ..errors import Misuse, RankFailure, StartError
from ..gathering import readers
from ..gathering.transfer import Receiver
from ..launch.local import LocalLaunchers
from ..launch.stacks import is_plumbing
from ..launch.torchrun.leader import Leader
from ..launch.workspace import Workspace, WorkspaceMaker
from ..marks import expectations, gates, marker, shared
from ..marks.body import Body
from ..marks.options import SETTINGS, Settings, chosen_options, seed_of
from ..unpatched import unpatched
from . import admission, reporting
from .background import BackgroundTest
from .console import Console
from .execution import CLEAN_UP_SECONDS
from .pools import Pools
from .ranked_test import RankedTest
from .retirement import retire

_RANKED = pytest.StashKey[RankedTest]()
_WITHIN_CALL = pytest.StashKey[RankedTest]()
_PASSED_CALLS = pytest.StashKey[list[RankedTest]]()
_HAS_USED_RANKS = pytest.StashKey[bool]()
_DECIDED_BY = "c10d_decided_by"


class Controller:
    """The hooks by which a pytest run hands its ranked tests to ranks."""

    workspace_maker: WorkspaceMaker
    _receiver: Receiver | None = None

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._collected: list[pytest.Function] = []
        self._readers: list[readers.Reader] = []
        self._launchers = LocalLaunchers(self._settings, self._make_workspace)
        self._pools = Pools(self._settings, self._launchers, Console(config, self._launchers.notes))
        self.current: pytest.Item | None = None
        """The test that is being set up, called or torn down."""
        self.environment = dict(os.environ)
        """As it was after collection, which a rank repeats."""

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        self.workspace_maker = WorkspaceMaker(self._config)
        self._config.add_cleanup(self._pools.close)

    def lead(self, leader: Leader | None) -> None:
        """Reach ranks through torchrun's other processes from now on, or no longer."""
        self._pools.leader = leader
        if leader:
            leader.welcome(seed_of(self._config), chosen_options(self._config))

    def warm_up(self) -> None:
        """For a front end that is sure to use ranks: the template then collects while this does."""
        with contextlib.suppress(OSError, StartError):
            # The first test says what is wrong.
            self._launchers.warm_up((), ())

    def note(self, text: str) -> None:
        """Have the run's summary say this, once."""
        self._pools.notes.append(text)

    def run_as_the_call(self, item: pytest.Function, case: marker.Case, body: Body) -> None:
        """Run an unmarked item on ranks, from within its own call, and raise as that ended."""
        __tracebackhide__ = True
        item.stash[_WITHIN_CALL] = ranked = RankedTest(item, self._pools, (case, body))
        ranked.run_whole()

    def run_for(self, item: pytest.Function, case: marker.Case, body: Body) -> RankedTest:
        """Run a body on ranks for an unmarked item, which may catch a failure and go on."""
        __tracebackhide__ = True
        _skip_for(self._admit(item, case))
        ranked = RankedTest(item, self._pools, (case, body), is_the_whole_test=False)
        self.decide_by(item, ranked, ranked.run_whole, _caller)
        return ranked

    def in_the_background(
        self, item: pytest.Function, case: marker.Case, body: Body
    ) -> BackgroundTest:
        return BackgroundTest(item, self._pools, (case, body), is_the_whole_test=False)

    def decide_by(
        self,
        item: pytest.Function,
        ranked: RankedTest,
        phases: Callable[[], None],
        note: Callable[[], str] = str,
    ) -> None:
        """Run its phases, so that an exception which reaches pytest brings their verdict along."""
        __tracebackhide__ = True
        item.stash[_HAS_USED_RANKS] = True
        try:
            phases()
        except (RankFailure, pytest.skip.Exception) as ended:
            verdict = ranked.verdict
            assert verdict is not None
            error: BaseException = ended
            if verdict.outcome != "skipped":
                ranked.verdict = verdict = replace(verdict, notes=(*verdict.notes, note()))
                error = reporting.exception_for(verdict, reporting.as_text(verdict, self._config))
            setattr(error, _DECIDED_BY, ranked)
            raise error from None
        ranked.verdict = None
        item.stash.setdefault(_PASSED_CALLS, []).append(ranked)

    def release(self, backend: Backend) -> None:
        """No further test needs the ranks that were kept with this backend's group."""
        self._pools.release(backend)

    def refusal(self, item: pytest.Function, message: str) -> RankFailure:
        """What to raise for a call that is wrong, so that no xfail mark excuses it."""
        error, ranked = RankFailure(message), RankedTest(item, self._pools)
        ranked.verdict = reporting.refusal(message)
        setattr(error, _DECIDED_BY, ranked)
        return error

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.environment = dict(os.environ)
        if any(map(marker.uses_ranks, session.items)):
            self._readers = readers.of(session)

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, Any]:
        """Sees every parameter of a test, even when the command line picks one by its id."""
        made = yield
        several = made if isinstance(made, list) else [made]
        self._collected += [item for item in several if isinstance(item, pytest.Function)]
        return made

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if isinstance(item, pytest.Function) and marker.is_testcase(item):
            # unittest's ids cannot hold parameters, but -k can still match them.
            with contextlib.suppress(Misuse):
                item.extra_keyword_matches.add(marker.case_of(item).label)
            self._collected.append(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if not (session.testsfailed or hasattr(self._config, "workerinput")):
            try:
                self._check_names()
                admission.check_requirements(self._settings)
                if not self._config.getoption("collectonly"):
                    admission.check_typed_backends(self._settings)
                expectations.check_all_match(self._tests)
            except (Misuse, StartError) as error:
                raise pytest.UsageError(str(error)) from None
        return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """pytest-timeout's limit becomes the deadline, whose report has the ranks' stacks."""
        if ranked := self._take_over(item):
            ranked.outer_timeout = settings.timeout
            return True
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_early(self, item: pytest.Item) -> Generator[None]:
        self.current = item
        self._take_over(item)
        self._receiver = Receiver(self._readers, item.session) if marker.uses_ranks(item) else None
        return (yield)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """After pytest's own skip marks, and before the item is set up."""
        __tracebackhide__ = True
        ranked = item.stash.get(_RANKED, None)
        try:
            shared.check(item, is_ranked=ranked is not None)
            if not (ranked or any(mark.name in gates.DESCRIPTIONS for mark in item.iter_markers())):
                return
            obstacle = self._admit(item, marker.case_of(item) if marker.is_ranked(item) else None)
        except (Misuse, StartError) as error:
            if ranked:
                ranked.refuse(str(error))
            pytest_api.forget_xfail(item)
            raise pytest.fail.Exception(f"{item.nodeid}: {error}", pytrace=False) from None
        _skip_for(obstacle)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        __tracebackhide__ = True
        if ranked := item.stash.get(_RANKED, None):
            ranked.next_item = nextitem
        try:
            return (yield)
        finally:
            if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
                self._tidy(item, is_last=nextitem is None)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """The innermost wrapper, so that other plugins see the verdict in the report."""
        report = yield
        passed_calls = item.stash.get(_PASSED_CALLS, [])
        while passed_calls:
            passed_calls.pop().amend(report)
        ranked = item.stash.get(_RANKED, None) or item.stash.get(_WITHIN_CALL, None)
        ranked = getattr(call.excinfo and call.excinfo.value, _DECIDED_BY, ranked)
        if ranked and ranked.amend(report) and self._wants_debugger:
            # pdb would open in the runner's frames, where there is nothing to see.
            call.excinfo = None
        if ranked or _HAS_USED_RANKS in item.stash:
            report.c10d_is_ranked = True  # type: ignore[attr-defined]
        if call.when == "teardown" and (gathered := item.stash.get(reporting.GATHERED, None)):
            # Kept ranks may end in the teardown of a test that is not theirs.
            receiver = self._receiver or Receiver(self._readers, item.session)
            self._pools.problems += receiver.merge(gathered)
            gathered.clear()
        if call.when == "teardown" and self._pools.problems:
            reporting.add_problems(item, report, self._pools.problems)
            self._pools.problems.clear()
        if self._pools.notes:
            report.c10d_notes = self._pools.notes.copy()  # type: ignore[attr-defined]
            self._pools.notes.clear()
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Ranks are left only if the run was cut short."""
        self._pools.patience = min(self._pools.patience, CLEAN_UP_SECONDS)
        # A second Ctrl-C ends them at once, and the summary still follows.
        with contextlib.suppress(KeyboardInterrupt):
            self._tidy(session, is_last=True, seconds=self._pools.patience)
        if self._pools.problems:
            print("", *self._pools.problems, sep="\nc10d: ", file=sys.stderr)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _tidy(
        self, node: pytest.Item | pytest.Session, *, is_last: bool, seconds: float | None = None
    ) -> None:
        try:
            if self._pools.patience:
                retire(node, self._pools, everything=is_last, seconds=seconds)
        except KeyboardInterrupt:
            self._pools.patience = 0
            raise
        finally:
            if is_last:
                with unpatched():
                    self._pools.close()

    def _make_workspace(self) -> Workspace:
        leader, maker = self._pools.leader, self.workspace_maker
        return leader.make_workspace(maker) if leader else maker.make()

    @property
    def _settings(self) -> Settings:
        """Read anew, since a front end may change them."""
        return self._config.stash[SETTINGS]

    @property
    def _wants_debugger(self) -> bool:
        return any(self._config.getoption(name, False) for name in ("usepdb", "trace"))

    def _take_over(self, item: pytest.Item) -> RankedTest | None:
        if _RANKED in item.stash:
            return item.stash[_RANKED]
        if not marker.is_ranked(item) or self._config.getoption("setupplan", False):
            return None
        item.stash[_RANKED] = ranked = RankedTest(item, self._pools)  # type: ignore[arg-type]
        # Replacing the whole protocol would skip the teardown of the modules around the item.
        vars(item).update(setup=ranked.setup, runtest=ranked.runtest, teardown=ranked.teardown)
        return ranked

    @unpatched()
    def _admit(self, item: pytest.Item, case: marker.Case | None) -> admission.Obstacle | None:
        if hasattr(self._config, "workerinput") and (problem := self._stale_known_failures):
            raise Misuse(problem)
        for obstacle in admission.obstacles(item, case):
            if refusal := admission.refusal_to_skip(obstacle, self._settings):
                raise Misuse(refusal)
            return obstacle
        return None

    def _check_names(self) -> None:
        for name in self._settings.backends:
            backend = registry.resolve(name, self._settings.setup)
            # xdist's controller collects nothing, so has not seen what test modules register.
            if not self._config.pluginmanager.has_plugin("dsession"):
                registry.check_known(backend)

    @property
    def _tests(self) -> list[tuple[pytest.Function, Backend | None]]:
        return [(item, marker.backend_of(item)) for item in self._collected]

    @functools.cached_property
    def _stale_known_failures(self) -> str | None:
        """An xdist worker cannot end the run with a usage error, so its tests carry it."""
        try:
            expectations.check_all_match(self._tests)
        except Misuse as error:
            return str(error)
        return None


def _caller() -> str:
    """A test may ask for ranks several times."""
    places = ((frame.f_code.co_filename, n) for frame, n in traceback.walk_stack(sys._getframe(3)))
    path, number = next(place for place in places if not is_plumbing(place[0]))
    return f"Started at {source_line((path, number, ''))}"


def _skip_for(obstacle: admission.Obstacle | None) -> None:
    __tracebackhide__ = True
    if obstacle and obstacle.unsupported:
        gates.skip_unsupported(obstacle.reason, at_item=True)
    if obstacle:
        raise pytest_api.make_skip(obstacle.reason, at_item=True)


CONTROLLER = pytest.StashKey[Controller]()
