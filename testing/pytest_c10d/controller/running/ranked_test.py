"""Gets the ranks for one test's body, and runs the body's phases on them."""

import traceback
from collections.abc import Callable

import pytest

from ..._compat import pytest_api
from ...errors import Misuse, StartError
from ...marks.body import Body
from ...marks.marker import Case
from ...protocol.orders import TestKey, When
from ...unpatched import unpatched
from ...verdict.decision import Verdict, refusal, worst
from ...verdict.events import Warned
from ..processes.pools import Pool, Pools
from ..telling import output, reporting, rerun
from . import kept_ranks
from .arrangement import Arrangement
from .supervisor import Supervisor


class RankedTest:
    """One run of a body on its ranks.

    It runs each phase when asked, and hands the ranks' output to pytest.
    """

    supervisor: Supervisor
    _arranged: Arrangement | None = None

    def __init__(self, item: pytest.Function, pools: Pools, case: Case, body: Body) -> None:
        self._item = item
        self._pools = pools
        self._case = case
        self._body = body
        self._has_debugged = self._has_ranks = False
        item.stash[reporting.HAS_USED_RANKS] = True

    def set_up(self) -> Verdict:
        """Gets the ranks, has them make the group and run the setup, and returns the verdict."""
        return self._run("setup", self._start)

    def call(self) -> Verdict:
        return self._run("call", lambda: self.supervisor.run("call"))

    def tear_down(self, next_test: TestKey | None = None) -> Verdict | None:
        """Runs the teardown, frees the launch, and returns the verdict.

        It returns None if the ranks had nothing left to do.
        """
        try:
            if self._has_ranks and self.supervisor.state.stage != "over":
                return self._run("teardown", lambda: self.supervisor.run("teardown", next_test))
            return None
        finally:
            self._release()

    def run_whole(self) -> Verdict:
        """Runs setup, call and teardown in one go, and returns the worst of their verdicts.

        This is for an item that asks for ranks during its own call.
        """
        try:
            setup = self.set_up()
            call = self.call() if setup.outcome == "passed" else None
        finally:
            teardown = self.tear_down()
        # The call's verdict comes first: if all have passed, it has what the ranks returned.
        return worst([call, setup, teardown])

    def _start(self) -> Verdict:
        self._arranged = arranged = Arrangement(self._item, self._pools, self._case, self._body)
        self.supervisor = Supervisor(
            self._pools, self._take_ranks(arranged), arranged.plan, arranged.jobs
        )
        self._has_ranks = True
        return self.supervisor.run("setup")

    def _take_ranks(self, arranged: Arrangement) -> Pool:
        """Returns a pool with enough ranks: new ones, or kept ones if the isolation allows."""
        case = self._case
        jobs = arranged.jobs
        isolation = arranged.plan.isolation
        if isolation == "process":
            return Pool(self._pools.start(jobs.seats))
        world = (case.backend, case.size)
        launched = (case.size, case.nodes) if case.torchrun_env else None
        # Libraries remember their variables and their device, and nothing undoes a backend's setup.
        own = case.backend if self._body.session else id(case.backend.setup)
        start = (jobs.variables, jobs.placement.devices, launched, own)
        group = world if isolation == "none" else None
        fixtures = world if pytest_api.has_wider_fixtures(self._item) else None
        pool = self._pools.take_kept(start, group, fixtures)
        while pool.group not in (None, group):
            kept_ranks.leave_group(self._item, self._pools, pool)
            pool = self._pools.take_kept(start, group, fixtures)
        pool.ranks += self._pools.start(jobs.seats, len(pool.ranks))
        return pool

    @unpatched()
    def _run(self, when: When, phases: Callable[[], Verdict]) -> Verdict:
        """Calls `phases`, passes the ranks' output on to pytest, and returns the verdict.

        If the runner itself fails, the ranks are abandoned, and the verdict describes the error.
        """
        __tracebackhide__ = True
        try:
            verdict = phases()
            phase = verdict.result.phase
            is_unexplained = {"crash", "hang"} & set(verdict.kinds) and phase != "leave"
            if is_unexplained or (verdict.causes and phase in ("start", "join")):
                self._pools.workspace.check_has_room()
            self._debug(verdict)
        except BaseException as error:
            is_ctrl_c = isinstance(error, KeyboardInterrupt)
            if self._has_ranks:
                self.supervisor.abandon(gently=is_ctrl_c)
            # pytest-timeout raises a failure from its signal handler.
            if is_ctrl_c or isinstance(error, pytest.fail.Exception):
                raise
            told = f"the runner failed:\n{traceback.format_exc()}"
            return refusal(str(error) if isinstance(error, (Misuse, StartError)) else told)
        section = when if self._body.scope == "test" else "call"
        output.add_sections(self._item, section, self.supervisor.ranks)
        assert self._arranged is not None
        if attempt := self._arranged.attempt:
            attempt.take_notes(self._arranged.jobs.common, verdict)
            if attempt.is_a_rerun:
                # pytest has had the same warnings and values from the first run.
                self.supervisor.reports.clear()
        reporting.pass_on(self._item, self.supervisor.reports, accept=verdict.result.is_clean)
        for text in self._arranged.warn(self.supervisor.watch):
            self.supervisor.feed(Warned(text))
        return self.supervisor.state.verdicts[when]

    def _debug(self, verdict: Verdict) -> None:
        """Opens the debugger in a rank after the test's first failure, under `--pdb`."""
        console = self._pools.console
        pool = self.supervisor.pool
        is_due = console.debugging.after_failure and verdict.outcome == "failed" and verdict.causes
        if is_due and not (self._has_debugged or console.has_quit):
            self._has_debugged = True
            ranks = {number: pool.ranks[number] for number in self.supervisor.state.present}
            if not console.post_mortem(verdict, ranks):
                self._pools.notes.append(f"{pool.last_tests.get(0)}: no rank was left for --pdb")
        if console.has_quit:
            self._item.session.shouldstop = "the debugger was quit"

    @unpatched()
    def _release(self) -> None:
        """Records what the launch has left behind, and frees its stores and devices."""
        if self._arranged and self._has_ranks:
            # The advice to preload is of no use under a front end such as `c10d-test`, which runs
            # this package's own tests and reads no ini file of the user's.
            if rerun.FRONT_END not in self._item.config.stash:
                self._pools.note_slow_imports(self.supervisor.slow_imports)
            gaps = [(one.what, one.by_the_rules) for one in self.supervisor.watch.unchecked()]
            has_left = self.supervisor.state.result.phase == "leave"
            self.supervisor.pool.group = None if has_left else (self._case.backend, self._case.size)
            self._arranged.release(gaps, has_left=has_left)
        elif self._arranged:
            self._arranged.release(None, has_left=False)
        self._arranged = None
