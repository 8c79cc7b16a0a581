"""One test on its ranks, from starting them to letting them go."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import get_args

from ..diagnosis.rules.review import Review
from ..diagnosis.watch import Watch
from ..launch.agent import Agent
from ..launch.files import STREAMS, label
from ..marks.body import Body
from ..marks.marker import Case
from ..protocol.alone import ALONE
from ..protocol.orders import Job, Leave, Phase, Step, Stop, TestKey, When
from ..protocol.reports import Exited, Finding, PhaseResult, Report
from ..protocol.trace import Line, Status
from ..protocol.words import name_ranks
from ..verdict import notes
from ..verdict.causes import Raised, outcome_of
from ..verdict.decision import Expected, Verdict, decide
from . import edits
from .gpus.placement import Placement
from .pools import Pool, Pools
from .supervisor import Supervisor

CLEAN_UP_SECONDS = 5.0
"""How long teardown may take once a test has been stopped."""
_LEAST_GROUP_SECONDS = 20.0
"""Making and destroying the group is not the test's time, so a short deadline does not apply."""

Output = Callable[[str, str], None]
"""Takes a stream's name and labelled text."""


class Execution:
    """Runs phases on all of a pool's ranks in step. Each method gives its last phase's verdict."""

    def __init__(
        self,
        pools: Pools,
        pool: Pool,
        timeout: float,
        *,
        live: bool,
        trace: bool = False,
        diagnose: bool = False,
        without: frozenset[int] = frozenset(),
    ) -> None:
        self._pools, self._pool, self._timeout = pools, pool, timeout
        self._live, self._trace, self._diagnose = live, trace, diagnose
        self.diagnosis = Watch([rank.files.trace for rank in pool.ranks], checks=diagnose)
        watch = self.diagnosis if trace else None
        self._supervisor = Supervisor(pool.ranks, self._tick, watch, without, pools.console)
        self._clock = pools.console.clock
        self._agent: Agent | None = None
        self._new = [rank for rank in pool.ranks if not rank.started]
        self._phase: Phase = "leave"
        self._deadline: float | None = None
        self._has_failed = bool(without)
        self._is_red = self._was_stopped = False
        self._review: Review | None = None
        self._is_adopted = False
        self._backends: tuple[str, ...] = ()
        self._stores: list[str] = []
        self._torn_down: PhaseResult | None = None
        self._evidence: tuple[list[Status], str] = ([], "")
        """The ranks' statuses and stderr, from before the last of them were stopped."""
        self.expected = Expected()
        self.is_over = False
        self.reports: list[Report] = []
        """The ranks' reports that have not been passed on yet."""

    def set_up(self, body: Body, case: Case, placement: Placement, seed: int) -> Verdict:
        start_timeout = self._pools.workspace.start_timeout
        verdict = self._decide(self._gather("start", start_timeout, start_timeout))
        if verdict.causes:
            return verdict
        for rank in self._new:
            # What a spawned rank printed while collecting, the controller has printed too.
            rank.files.skip()
        self._new = []
        self.diagnosis.ledger.has_tags = case.backend.supports("tags")
        # A real NCCL enforces its own rules.
        rules = case.rules if case.rules and case.backend.device == "cpu" else frozenset()
        self._review, self._backends = Review(rules) if rules else None, case.backend.torch_backends
        self._is_adopted = ALONE in case.env
        leader, limit = self._pools.leader, self._group_seconds
        folder = self._pools.workspace.new_path("world")
        self._stores, self._phase = [f"{folder}.store"], "join"
        self._supervisor.may_exit = body.is_program
        if case.torchrun_env:
            self._agent = Agent(self._nodes(case), leader.listen() if leader else None)
            self._stores.append(f"{folder}.agent")
        for number, rank in enumerate(self._pool.ranks):
            job = Job(
                *(body, number, case.size, seed, self._timeout, limit, folder.name, self._trace),
                env={
                    **(self._agent.variables(number) if self._agent else {}),
                    **(placement.env[number] if placement.env else {}),
                    **case.env,
                },
                debugging=self._pools.console.debugging,
                device=placement.devices[number] if placement.devices else None,
                store_address=leader.store_address if leader else None,
                hosts=leader.cluster.hosts(case.size) if leader else 1,
                agent_port=self._agent.port if self._agent else None,
                devices_wanted=placement.uncounted,
                devices_are_required=placement.is_required,
                rules=rules,
            )
            rank.send(job)
            self._pool.last_tests[number] = body.test[1]
        verdict = self._decide(self._gather("join", limit, limit))
        self._pools.reap()
        if verdict.outcome != "passed":
            return verdict
        if body.is_program or self._pool.isolation != "process":
            self._pools.stand_by(self._pool)
        self._deadline = self._clock() + self._timeout
        return self._decide(self._step("setup"))

    def call(self) -> Verdict:
        result = self._step("call")
        if finding := self._unmatched(result):
            # A fixture's teardown may yet match the call. If it does not, the test is to blame.
            self._torn_down = self._step("teardown")
            if self._left_behind():
                self._torn_down = replace(self._torn_down, finding=None, follows_failure=True)
                result = replace(result, finding=finding)
        return self._decide(result)

    def call_to_the_end(self, on_exit: Callable[[int, Exited], None]) -> Verdict:
        """For ranks that end in their call, and so have no later phase."""
        self._supervisor.on_exit = on_exit
        return self._decide(self._step("call"))

    def learn(self, reports: Iterable[Report]) -> None:
        # Often only one rank imports a thing.
        for imports in filter(None, (report.imported for report in reports)):
            self._pool.launcher.learn(imports)

    def kill(self) -> None:
        for rank in self._pool.ranks:
            rank.kill()

    def tear_down(self, next_test: TestKey | None) -> Verdict:
        if self._deadline is None:
            return self.leave(exit=True)
        keep = self._pool.isolation != "process" and not (self._has_failed or self._torn_down)
        result = self._torn_down or self._step("teardown", next_test if keep else None)
        verdict = self._decide(replace(result, finding=self._unmatched(result) or result.finding))
        keep = keep and not (verdict.causes or result.departed or self._is_left_open)
        self.learn(() if self._has_failed else result.reports)
        if keep and self._pool.isolation == "none" and all(r.group_intact for r in result.reports):
            # With no trace, unequal counts are the only sign of a call that is still open.
            is_uneven = not self._trace and len({r.group_calls for r in result.reports}) > 1
            keep = not (is_uneven or self._left_behind() or self.diagnosis.has_spoilt_a_group())
            if keep:
                self.is_over = True
                return verdict
        left = self.leave(exit=not keep)
        is_worse = verdict.outcome == "passed" or verdict.outcome != left.outcome == "failed"
        return left if is_worse else verdict

    def leave(self, *, exit: bool, seconds: float | None = None) -> Verdict:
        limit = seconds or self._group_seconds
        # Destroying a group waits for its unfinished calls, which after a failure never finish.
        is_whole = not (self._has_failed or self._supervisor.departed)
        is_whole &= not (self._is_left_open and "nccl" in self._backends)
        self._end_the_frozen()
        self._supervisor.send(Leave(limit, exit, is_whole, self._is_red))
        if self._deadline is not None:
            # Gloo sleeps as its group is destroyed, which leaves the cores to the next ranks.
            self._pools.stand_by(self._pool)
        verdict = self._decide(self._gather("leave", limit, limit))
        if exit or self._has_failed or self._supervisor.departed:
            self._pools.dismiss(self._pool)
        for store in self._stores:
            with contextlib.suppress(OSError):
                os.unlink(store)
        self.is_over = True
        return verdict

    def debug(self, verdict: Verdict, why: str) -> None:
        """Open the debugger on the first cause, or else on a rank that it held up."""
        cause, console = verdict.causes[0], self._pools.console
        places = [(n, it.message) for n, it in cause.failures] if isinstance(cause, Raised) else []
        troubled = (r.rank for r in verdict.result.ranks if outcome_of(r) in ("busy", "failed"))
        if verdict.result.phase in get_args(When):
            for n, message in (*places, *((rank, None) for rank in sorted(troubled))):
                is_there = n not in self._supervisor.absent
                if is_there and console.post_mortem(n, self._pool.ranks[n], message, why):
                    return
        self._pools.notes.append(f"{self._pool.last_tests.get(0)}: no rank was left for --pdb")

    def close(self) -> None:
        if self._agent:
            self._agent.close()

    def take_warnings(self) -> list[tuple[str, Line]]:
        return self.diagnosis.take_warnings()

    def whole_output(self) -> list[tuple[str, str]]:
        return [(r.files.whole("stdout"), r.files.whole("stderr")) for r in self._pool.ranks]

    def abandon(self, *, gently: bool) -> None:
        """The controller cannot go on. A second Ctrl-C cuts the gentle way short."""
        try:
            if gently and not self.is_over and self._phase != "start":
                if self._phase not in ("teardown", "leave"):
                    self._supervisor.send(Stop())
                leave = Leave(CLEAN_UP_SECONDS, exit=True, destroy=False, is_failed=True)
                self._supervisor.send(leave)
                self._supervisor.await_exits(CLEAN_UP_SECONDS)
        except KeyboardInterrupt:
            self._pools.patience = 0
            raise
        finally:
            self.kill()
            if not self.is_over:
                self._pools.dismiss(self._pool)
            self.is_over = True

    def take_output(self, output: Output) -> None:
        if self._live:
            self._echo(unfinished=True)
        for stream in ("log",) if self._live else STREAMS:
            texts = [label(n, rank.files.take(stream)) for n, rank in enumerate(self._pool.ranks)]
            if any(texts):
                output(stream, "".join(texts))

    @property
    def _group_seconds(self) -> float:
        least = _LEAST_GROUP_SECONDS + len(self._pool.ranks)
        return least if self._is_red else max(self._timeout, least)

    @property
    def _is_left_open(self) -> bool:
        """A refused call can leave NCCL's group of calls open, and later ones never start."""
        # Gloo refuses cleanly, and where nothing can fork, new ranks take seconds.
        is_spared = self._backends == ("gloo",) and sys.platform != "linux"
        return self.diagnosis.ledger.has_refusal and not (is_spared or self._is_adopted)

    def _nodes(self, case: Case) -> list[int]:
        if case.nodes is None and (leader := self._pools.leader):
            return [position.host for position in leader.cluster.positions_for(case.size)]
        return [rank * (case.nodes or 1) // case.size for rank in range(case.size)]

    def _end_the_frozen(self) -> None:
        """Clean-up would otherwise wait for them."""
        for number in self._supervisor.departed:
            self._pool.ranks[number].kill()

    def _step(self, phase: When, next_test: TestKey | None = None) -> PhaseResult:
        assert self._deadline is not None
        left, limit = self._deadline - self._clock(), self._timeout
        is_formality = self._was_stopped and self._is_red
        if is_formality or (self._has_failed and left < CLEAN_UP_SECONDS):
            left = limit = CLEAN_UP_SECONDS
        self._phase = phase
        if phase == "teardown":
            self._end_the_frozen()
        self._supervisor.send(Step(phase, left, next_test))
        result = self._gather(phase, left, limit)
        if is_formality and result.expired:
            slow = name_ranks(known.rank for known in result.ranks if known.stopped)
            test = self._pool.last_tests[0]
            self._pools.notes.append(f"{test}: teardown on {slow} was cut short after {limit:g} s")
            return replace(result, expired=None)
        return result

    def _gather(self, phase: Phase, seconds: float, limit: float) -> PhaseResult:
        """All that can be known of a phase. No rank is still busy with it afterwards."""
        self._phase = phase
        result = self._supervisor.watch(phase, seconds, limit, self.expected)
        self._tick()
        busy = [known.rank for known in result.ranks if known.stopped]
        if phase != "start" and result.finding is None:
            finding = self.diagnosis.conclude(busy) or edits.disagreement(result)
            result = replace(result, finding=finding)
        if self._review and not (self._has_failed or result.finding):
            result = replace(result, finding=self._review.finding(result, self.diagnosis.ledger))
        if not result.is_clean:
            stderr = "".join(rank.files.peek("stderr") for rank in self._pool.ranks)
            self._evidence = self.diagnosis.statuses(), stderr
            self._was_stopped |= bool(busy)
            result = self._supervisor.stop(result)
        self.reports += result.reports
        return result

    def _decide(self, result: PhaseResult) -> Verdict:
        verdict = decide(result, self.expected)
        if not verdict.causes:
            return verdict
        self._has_failed = True
        self._is_red |= verdict.outcome == "failed"
        if any(isinstance(cause, Finding) for cause in verdict.causes):
            self._supervisor.failed.update(range(result.size))
        self.diagnosis.stop_following()
        is_unexplained = {"crash", "hang"} & set(verdict.kinds) and result.phase != "leave"
        if is_unexplained or result.phase in ("start", "join"):
            self._pools.workspace.check_has_room()
        return notes.annotate(verdict, self.diagnosis, *self._evidence)

    def _unmatched(self, result: PhaseResult) -> Finding | None:
        """Only where nothing else has gone wrong, which would explain it."""
        is_news = self._diagnose and result.is_clean and not self._has_failed
        return self._left_behind() if is_news else None

    def _left_behind(self) -> Finding | None:
        return self.diagnosis.left_behind()

    def _tick(self) -> None:
        # Ranks can end without their folder.
        if self._phase != "leave":
            self._pools.workspace.check_exists()
        if self._agent:
            self._agent.serve_if_called()
        if self._live:
            self._echo()

    def _echo(self, *, unfinished: bool = False) -> None:
        for number, rank in enumerate(self._pool.ranks):
            if rank in self._new:
                continue
            for stream, target in (("stdout", sys.stdout), ("stderr", sys.stderr)):
                if text := rank.files.take_lines(stream, unfinished=unfinished):
                    encoding = target.encoding or "utf-8"
                    target.write(label(number, text).encode(encoding, "replace").decode(encoding))
                    target.flush()
