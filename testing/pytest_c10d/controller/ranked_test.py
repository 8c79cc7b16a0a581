import dataclasses
import traceback
import warnings
import zlib
from collections.abc import Callable

import pytest

from ..diagnosis import wording
from ..diagnosis.watch import Watch
from ..errors import Misuse, StartError
from ..marks.body import Body
from ..marks.marker import Case
from ..marks.options import DEFAULT_TIMEOUT, SETTINGS, seed_of
from ..protocol.orders import Job, TestKey, When
from ..protocol.rules import NCCL_RULES
from ..unpatched import unpatched
from ..verdict.decision import Verdict, refusal, worst
from ..verdict.events import Plan, Warned
from . import kept_ranks, output, reporting, requirements, shaking
from .gpus.placement import Placement, place
from .jobs import Jobs
from .launches import Launch
from .pools import Pools
from .supervisor import Supervisor

_LEAST_FOR_HOLDS = 10.0


class RankedTest:
    """One body on its ranks. It runs a phase when asked, and hands the ranks' output to pytest."""

    supervisor: Supervisor
    _jobs: Jobs | None = None
    _attempt: shaking.Attempt | None = None

    def __init__(self, item: pytest.Function, pools: Pools, case: Case, body: Body) -> None:
        self._item, self._pools, self._case, self._body = item, pools, case, body
        self._placement = Placement()
        self._warnings_given = 0
        self._has_debugged = self._has_ranks = False
        self.output: list[tuple[str, str]] = []
        """Each rank's stdout and stderr, if the body is a script."""
        item.stash[reporting.HAS_USED_RANKS] = True

    def set_up(self, *, is_only_a_call: bool = False) -> Verdict:
        return self._run("setup", lambda: self._start(is_only_a_call))

    def call(self) -> Verdict:
        return self._run("call", lambda: self.supervisor.run("call"))

    def tear_down(self, next_test: TestKey | None = None) -> Verdict | None:
        """None if there was nothing left to do."""
        try:
            state = self.supervisor.state if self._has_ranks else None
            if state and (state.stage, state.asked.phase) == ("running", "call"):
                # It began early, and pytest has not come for it, as after Ctrl-C.
                try:
                    self.supervisor.abandon(gently=True)
                except KeyboardInterrupt:
                    # pytest is ending its session, where this would cost the summary.
                    self._item.session.shouldstop = "interrupted"
            elif state and state.stage != "over":
                return self._run("teardown", lambda: self.supervisor.run("teardown", next_test))
            return None
        finally:
            self._release()

    def run_whole(self) -> Verdict:
        """All three phases, for an item whose own call has asked for them."""
        try:
            setup = self.set_up()
            call = self.call() if setup.outcome == "passed" else None
        finally:
            teardown = self.tear_down()
        # If all have passed, the call's has what the ranks returned.
        return worst([call, setup, teardown])

    def _start(self, is_only_a_call: bool) -> Verdict:
        item, pools, case, body = self._item, self._pools, self._case, self._body
        is_folder_gone = not pools.workspace.folder.is_dir()
        kept_ranks.retire(item, pools, everything=is_folder_gone)
        if is_folder_gone:
            pools.start_afresh()
        self._placement = self._place()
        plan, launch = _plan(item, case, body), pools.launches.next(body.test[1])
        # A fixture that outlives the test is not run again with it.
        if launch.owner == body.test[1]:
            self._attempt = shaking.attempt_for(item, case, is_under_torchrun=bool(pools.leader))
        attempt, for_holds = self._attempt, 0.0
        if attempt:
            for_holds = max(plan.timeout, _LEAST_FOR_HOLDS) * attempt.variation.holds
            plan = plan._replace(
                is_traced=True, timeout=min(plan.timeout + for_holds, attempt.seconds)
            )
            if attempt.is_a_rerun or attempt.variation.kind != "plain":
                case = dataclasses.replace(case, isolation="process")
        self._jobs = jobs = self._jobs_for(case, body, plan, launch)
        if attempt:
            attempt.apply(jobs)
        pool = pools.acquire(case, jobs)
        if attempt:
            shake = attempt.order(pools.workspace.new_path("shake"), case.size, for_holds)
            jobs.common = jobs.common._replace(shake=shake)
        plan = plan._replace(isolation=pool.isolation, has_group=pool.has_group)
        plan = plan._replace(is_only_a_call=is_only_a_call and not attempt)
        jobs.common, rules = jobs.common._replace(has_group=pool.has_group), jobs.common.rules
        traces = [rank.files.trace for rank in pool.ranks]
        watch = Watch(traces, rules, has_tags=case.backend.supports("tags"))
        self.supervisor, self._has_ranks = Supervisor(pools, pool, plan, watch, self._jobs), True
        return self.supervisor.run("setup")

    def _jobs_for(self, case: Case, body: Body, plan: Plan, launch: Launch) -> Jobs:
        pools, rules = self._pools, case.rules or frozenset()
        rules -= NCCL_RULES if _why_no_rules(case) else frozenset()
        seed = zlib.crc32(f"{seed_of(self._item.config)} {launch.name}".encode(errors="replace"))
        job = Job(
            body, case.size, seed, plan.timeout, plan.is_traced, rules, pools.console.debugging
        )
        return Jobs(job, case, self._placement, pools.workspace, pools.leader, launch.number)

    @property
    def is_alone(self) -> bool:
        """Its ranks serve no other test and have no devices, and it is not to be run again."""
        is_fresh = self._has_ranks and self.supervisor.pool.key is None
        return is_fresh and self._placement == Placement() and not self._attempt

    @unpatched()
    def prepare(self, item: pytest.Function, case: Case, body: Body) -> None:
        """Has the group of the next test made while this one runs."""
        jobs = self._jobs_for(case, body, _plan(item, case, body), Launch(body.test[1]))
        self._pools.meet_early(self.supervisor.pool, case, jobs)

    def _place(self) -> Placement:
        """Waiting for devices comes before any limit starts to run."""
        item, case, settings = self._item, self._case, self._item.config.stash[SETTINGS]
        if leader := self._pools.leader:
            return Placement(leader.cluster.local_ranks(case.size))
        gpus, say = requirements.gated_gpus(item), self._pools.console.say
        placement = place(case, gpus, settings.share_gpu, item.nodeid, say)
        if placement.uncounted:
            lack = requirements.SkipReason("", case.backend, placement.uncounted)
            placement.is_required = bool(requirements.refusal_to_skip(lack, settings))
        return placement

    @unpatched()
    def _run(self, when: When, phases: Callable[[], Verdict]) -> Verdict:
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
        output.add_sections(self._item, section, self.supervisor.pool.ranks)
        if self._attempt and self._jobs and self._jobs.common.shake:
            self._attempt.take_notes(self._jobs.common.shake, self._case.size, verdict)
        if self._attempt and self._attempt.is_a_rerun:
            # pytest has had the same warnings and values from the first run.
            self.supervisor.reports.clear()
        reporting.pass_on(self._item, self.supervisor.reports, accept=verdict.result.is_clean)
        self._warn()
        return self.supervisor.state.verdicts[when]

    def _warn(self) -> None:
        oversized = [*self.supervisor.watch.log.oversized.values()][self._warnings_given :]
        self._warnings_given += len(oversized)
        for send, receive in oversized if self.supervisor.state.plan.is_diagnosed else ():
            text = wording.oversized(send, receive)
            try:
                warnings.warn_explicit(text, RuntimeWarning, *receive.call.line[:2])
            except RuntimeWarning:
                self.supervisor.feed(Warned(f"RuntimeWarning: {text}"))

    def _debug(self, verdict: Verdict) -> None:
        console, pool = self._pools.console, self.supervisor.pool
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
        if self._jobs:
            has_left = self._has_ranks and self.supervisor.state.result.phase == "leave"
            self._jobs.close(has_left=has_left)
        if self._has_ranks:
            self._pools.keep_group(
                self.supervisor.pool, self.supervisor.state.result.phase == "teardown"
            )
            gaps = [(one.what, one.by_the_rules) for one in self.supervisor.watch.unchecked()]
            calls = self.supervisor.watch.log.last_calls
            is_a_script = self._body.exits == "zero passes" and self.supervisor.state.plan.is_traced
            if is_a_script and len(calls) > 1 and not any(calls):
                gaps.append(("anything, since the script's ranks made no process group", None))
            self._item.stash.setdefault(reporting.REACH, []).append(
                (_why_no_rules(self._case), gaps)
            )
        if self._has_ranks and self._body.exits == "zero passes":
            files = (rank.files for rank in self.supervisor.pool.ranks)
            self.output = [(one.whole("stdout"), one.whole("stderr")) for one in files]
        if self._placement.lease:
            # The next holder needs the memory that ending ranks still have.
            self._pools.reap()
            self._placement.lease.release()


def _why_no_rules(case: Case) -> str:
    """Why NCCL's rules do not hold the test, or nothing if they do."""
    if NCCL_RULES.isdisjoint(case.rules or ()):
        return "it turns the rules off"
    return "" if case.backend.device == "cpu" else reporting.HAS_OWN_RULES


def _plan(item: pytest.Function, case: Case, body: Body) -> Plan:
    settings, backends = item.config.stash[SETTINGS], case.backend.torch_backends
    expected = reporting.expected_of(item, case.backend)
    if body.scope == "part of the call":
        # A known failure is of a whole test: one part of several need not show it.
        expected = expected._replace(known=())
    # The marker turns the checks off; only the option also spares the cost of the trace.
    is_diagnosed = settings.diagnose if case.diagnose is None else case.diagnose
    is_traced = settings.diagnose or is_diagnosed or bool(case.rules or body.recording)
    limits = (case.timeout or settings.timeout or DEFAULT_TIMEOUT, settings.start_timeout)
    plan = Plan(case.size, *limits, expected, "process", body.exits, is_traced, is_diagnosed)
    # Gloo refuses cleanly.
    if body.session or backends == ("gloo",):
        return plan
    return plan._replace(refusal_spoils="destroying" if "nccl" in backends else "reuse")
