import time
from collections.abc import Callable
from typing import get_args

from ...diagnosis import unmatched, unproven
from ...diagnosis.watch import Watch
from ...launch.base import stacks_of, wait_for
from ...protocol.orders import Extend, HangUp, Phase, TestKey, When
from ...protocol.reports import DebuggerOutput, Exited, Report
from ...verdict import events
from ...verdict.decision import Verdict
from ...verdict.machine import reported_in, step
from ...verdict.results import Evidence, RankResult
from ...verdict.state import State
from ..processes.jobs import Jobs
from ..processes.pools import Pool, Pools
from ..telling import output

_LOOK_EVERY = 0.05


class Supervisor:
    """Feeds a test's state machine with what its ranks do, and carries out its actions."""

    def __init__(
        self, pools: Pools, pool: Pool, plan: events.Plan, jobs: Jobs | None = None
    ) -> None:
        """Without `jobs` there is no test, and the ranks can only be told to leave."""
        self._pools, self.pool, self._jobs = pools, pool, jobs
        self.ranks = pool.ranks[: plan.size]
        started = frozenset(number for number, rank in enumerate(self.ranks) if rank.started)
        self.state = State.before(
            plan._replace(started=started, absent=frozenset(range(pool.ended)))
        )
        traces = [rank.files.trace for rank in self.ranks]
        self.watch = (
            Watch(traces, jobs.common.rules, has_tags=jobs.has_tags) if jobs else Watch(traces)
        )
        self.reports: list[tuple[int, Report]] = []
        """With their ranks, until they have been passed on to pytest."""
        self.on_exit: Callable[[int, Exited], None] | None = None
        self.slow_imports: set[str] = set()
        self._has_dismissed = False

    def run(self, phase: Phase, next_test: TestKey | None = None) -> Verdict:
        if self._is("idle"):
            self.feed(events.Asked(phase, next_test))
        self._drive()
        return self.state.verdicts[reported_in(phase)]

    def abandon(self, *, gently: bool) -> None:
        """The controller cannot go on. A second Ctrl-C cuts the gentle way short."""
        try:
            self.feed(events.Interrupted(gently))
            self._drive()
        except KeyboardInterrupt:
            self._pools.is_patient = False
            raise
        finally:
            self.feed(events.Interrupted(gently=False))

    def feed(self, event: events.Event) -> None:
        self.state = state = step(self.state, event, self._pools.console.clock())
        self.watch.departed = state.result.departed
        if self.watch.is_following and state.is_out_of_step:
            self.watch.stop_following()
        for action in state.actions:
            self._carry_out(action)
        if state.stage == "over" and not (state.keeps_ranks or self._has_dismissed):
            self._has_dismissed = True
            self._pools.dismiss(self.pool, len(self.ranks))

    def _carry_out(self, action: events.Action) -> None:
        if isinstance(action, events.SendJobs):
            assert self._jobs is not None
            for number, rank in enumerate(self.ranks):
                rank.send(self._jobs.of(number, action.seconds))
                self.pool.last_tests[number] = self._jobs.body.test[1]
        elif isinstance(action, events.Note):
            self._pools.notes.append(f"{self.pool.last_tests[0]}: {action.text}")
        elif isinstance(action, events.Kill):
            for number in action.ranks:
                self.ranks[number].kill()
        else:
            if isinstance(action.order, HangUp):
                self.watch.stop_following()
            for number in sorted(action.ranks):
                self.ranks[number].send(action.order)

    def _is(self, *stages: str) -> bool:
        return self.state.stage in stages

    def _drive(self) -> None:
        next_look = time.monotonic() + _LOOK_EVERY
        while not self._is("idle", "over"):
            if self._is("examining"):
                self._tend()
                self.feed(self._examine())
                continue
            self._listen()
            self.feed(events.Tick())
            if self._is("running") and time.monotonic() >= next_look:
                next_look = time.monotonic() + _LOOK_EVERY
                self._look()
            if self._is("running", "stopping", "abandoning"):
                self._tend()
                wait_for([self.ranks[number] for number in self.state.wait.ranks])

    def _listen(self) -> None:
        # A rank that has reported may still die while it waits for the rest.
        for number in sorted(self.state.present if self._is("running") else self.state.wait.ranks):
            rank, console = self.ranks[number], self._pools.console
            message = rank.receive()
            while isinstance(message, DebuggerOutput) and self._is("running"):
                message = console.converse(number, rank, message)
                extend = Extend(self.state.wait.until - console.clock())
                self._carry_out(events.Send(self.state.present, extend))
            if isinstance(message, Exited):
                if self.on_exit and self._is("running"):
                    self.on_exit(number, message)
                if not rank.started:
                    message = message._replace(output=rank.files.output())
                self.feed(RankResult(number, exited=message, stack=rank.files.stack()))
            elif isinstance(message, Report):
                if not rank.started:
                    # What a rank printed while collecting, the controller has printed too.
                    rank.started = True
                    rank.files.skip()
                self.slow_imports.update(message.slow_imports)
                self.reports.append((number, message))
                self.feed(RankResult(number, message))

    def _look(self) -> None:
        state, phase = self.state, self.state.result.phase
        if phase in ("start", "leave"):
            return
        busy, left, hold = state.wait.ranks, state.wait.until - state.now, None
        if state.failed:
            hold = self.watch.hold(state.failed, busy, left) if state.plan.is_traced else None
            self.feed(events.Held(hold))
        if state.plan.is_traced and hold in (None, "free") and phase in get_args(When):
            if not state.plan.is_diagnosed:
                self.watch.read()
            elif found := self.watch.look([known.rank for known in state.result.ranks], left):
                self.feed(found)

    def _tend(self) -> None:
        # Ranks can end without their folder.
        if self._jobs and self.state.result.phase != "leave" and not self._is("abandoning"):
            self._pools.workspace.check_exists()
        if self._jobs and self._jobs.agent:
            self._jobs.agent.serve_if_called()
        if self._pools.console.is_live:
            output.echo(self.ranks)

    def _examine(self) -> events.Examined:
        state, watch, result = self.state, self.watch, self.state.result
        busy = {number: self.ranks[number] for number in state.wait.ranks}
        stacks = stacks_of(busy) if result.expired else {}
        mismatch = watch.conclude(state.wait.ranks) if result.phase != "start" else None
        mismatch = mismatch if state.plan.is_diagnosed else None
        evidence, is_well = None, result.is_clean and not mismatch
        if not is_well:
            statuses = watch.statuses()
            stderr = "".join(rank.files.peek("stderr") for rank in self.ranks)
            why = unproven.explain(statuses, watch.log) if state.plan.is_diagnosed else ""
            evidence = Evidence(statuses, watch.log.history(), stderr, why)
        if result.phase not in get_args(When):
            return events.Examined(mismatch, stacks=stacks, evidence=evidence)
        reports = ((known.rank, known.report) for known in result.ranks if known.report)
        failures = {rank: report.failures for rank, report in reports if not report.departure}
        violations = watch.violations(failures, is_whole=is_well and len(failures) == result.size)
        left, log = unmatched.find(watch.log, result.departed), watch.log
        return events.Examined(
            mismatch, violations, left, log.has_refusal, log.has_spoilt_a_group(), stacks, evidence
        )
