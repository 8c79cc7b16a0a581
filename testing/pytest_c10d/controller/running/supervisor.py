"""Connects one test's state machine to the test's real ranks.

`verdict.machine.step` decides everything about a test, but does no I/O. The `Supervisor` does the
I/O, and leaves the outcome to the machine. It turns what the ranks do into events, feeds each
event to the machine, and carries out the actions that come back:

    reports, exits, traces, time --events--> step() --actions--> send, kill, note

pytest asks for one phase at a time, through `run`. The supervisor then loops in `_drive`, and the
machine's stage says what each turn of the loop does:

    running      The ranks are in a phase. `_listen` feeds their reports and exits, and a `Tick`
                 lets deadlines pass. Every 50 ms, `_look` reads the traces, to find a deadlock or
                 a mismatch, and to see whether busy ranks only wait for a rank that has failed.
    examining    The phase has ended, or has been given up. `_examine` gathers the stacks and the
                 diagnosis's findings into one `Examined` event.
    stopping     The ranks that were still busy have been told to stop. The loop listens for them.
    abandoning   After Ctrl-C, the ranks have a short time to tear down. The loop listens for them.
    idle         The loop ends, and `run` returns the verdict. pytest will ask for the next phase.
    over         The loop ends for good. The ranks are dismissed, unless the machine keeps them.

One call of `run` may cover several of the machine's phases: "setup" includes start and join, and
"teardown" includes leave.

For example, in `run("call")` rank 1 fails an assertion while rank 0 waits in a barrier:

1. `Asked("call")` goes in, and the action that comes back sends both ranks a `RunPhase`.
2. `_listen` feeds rank 1's failed report.
3. `_look` sees that rank 0 only waits for rank 1, and feeds `Held`. Rank 1 is sent a `HangUp`.
4. The barrier raises, and `_listen` feeds rank 0's report of a lost peer.
5. `_examine` supplies the evidence. The machine makes the verdict, and is idle.

These rules always hold:

- Only `feed` advances the state, and it carries out an event's actions before it returns.
- The ranks are heard before each `Tick`, so a report that is waiting never misses the deadline.
- The machine's time is the console's clock, which stands still while a debugger is open.
- Once a rank has hung up or a phase has gone wrong, the watch stops following the ranks' calls.
  The ranks are then out of step, so a further mismatch would prove nothing.
"""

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
    """The driver of one test's state machine, which feeds it events and carries out its actions."""

    def __init__(
        self, pools: Pools, pool: Pool, plan: events.Plan, jobs: Jobs | None = None
    ) -> None:
        """Takes charge of the pool's first `plan.size` ranks.

        Without `jobs` there is no test, and the ranks can only be told to leave.
        """
        self._pools = pools
        self.pool = pool
        self._jobs = jobs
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
        """The reports that have not been passed on to pytest yet, each with its rank's number."""
        self.on_exit: Callable[[int, Exited], None] | None = None
        """A callback that gets the number and the exit of a rank which ends during a phase."""
        self.slow_imports: set[str] = set()
        self._has_dismissed = False

    def run(self, phase: Phase, next_test: TestKey | None = None) -> Verdict:
        """Runs a phase on the ranks, and returns its verdict.

        `next_test` is the test that follows, whose fixtures a teardown keeps.
        """
        if self._is("idle"):
            self.feed(events.Asked(phase, next_test))
        self._drive()
        return self.state.verdicts[reported_in(phase)]

    def abandon(self, *, gently: bool) -> None:
        """Gives the test up, because the controller cannot go on.

        With `gently` the ranks may first tear down, unless a second Ctrl-C cuts that short.
        """
        try:
            self.feed(events.Interrupted(gently))
            self._drive()
        except KeyboardInterrupt:
            self._pools.is_patient = False
            raise
        finally:
            self.feed(events.Interrupted(gently=False))

    def feed(self, event: events.Event) -> None:
        """Gives the state machine one event, and carries out the actions that come back."""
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
        """Feeds the machine until it is idle or the test is over."""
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
        """Feeds the machine each rank's next report or exit, and relays any rank's debugger."""
        # A rank that has reported may still die while it waits for the rest.
        heard = self.state.present if self._is("running") else self.state.wait.ranks
        for number in sorted(heard):
            rank = self.ranks[number]
            console = self._pools.console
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
        """Reads the traces of a running phase, and feeds the machine what they show."""
        state = self.state
        phase = self.state.result.phase
        if phase in ("start", "leave"):
            return
        busy = state.wait.ranks
        seconds_left = state.wait.until - state.now
        hold = None
        if state.failed:
            if state.plan.is_traced:
                hold = self.watch.hold(state.failed, busy, seconds_left)
            self.feed(events.Held(hold))
        if state.plan.is_traced and hold in (None, "free") and phase in get_args(When):
            if not state.plan.is_diagnosed:
                self.watch.read()
            elif found := self.watch.look(
                [known.rank for known in state.result.ranks], seconds_left
            ):
                self.feed(found)

    def _tend(self) -> None:
        """Checks that the temp folder exists, serves the agent's store, and shows live output."""
        # Ranks that are only ending can do without the temp folder.
        if self._jobs and self.state.result.phase != "leave" and not self._is("abandoning"):
            self._pools.workspace.check_exists()
        if self._jobs and self._jobs.agent:
            self._jobs.agent.serve_if_called()
        if self._pools.console.is_live:
            output.echo(self.ranks)

    def _examine(self) -> events.Examined:
        """Gathers the findings, stacks and evidence of a phase that has ended or been given up."""
        state = self.state
        watch = self.watch
        result = self.state.result
        busy = {number: self.ranks[number] for number in state.wait.ranks}
        stacks = stacks_of(busy) if result.expired else {}
        mismatch = watch.conclude(state.wait.ranks) if result.phase != "start" else None
        mismatch = mismatch if state.plan.is_diagnosed else None
        evidence = None
        is_well = result.is_clean and not mismatch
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
        return events.Examined(
            mismatch=mismatch,
            violations=violations,
            unmatched=unmatched.find(watch.log, result.departed),
            has_refusal=watch.log.has_refusal,
            has_spoilt_a_group=watch.log.has_spoilt_a_group(),
            stacks=stacks,
            evidence=evidence,
        )
