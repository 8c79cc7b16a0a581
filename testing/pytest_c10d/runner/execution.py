"""One test on its ranks, from starting them to letting them go."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable

from ..diagnosis.watch import Watch
from ..marker import Case
from ..words import name_ranks
from . import edits, postmortem
from .files import STREAMS, label
from .fleet import Crew, Fleet
from .merge import merge
from .records import Job, Leave, Phase, PhaseResult, Portrait, Report, Step, Stop, TestKey, When
from .seating import Seating
from .supervisor import Supervisor

CLEAN_UP_SECONDS = 5.0
"""How long teardown may take once a test has been stopped."""
_LEAST_GROUP_SECONDS = 20.0
"""Making and destroying the group is not the test's time, so a short deadline does not apply."""

Output = Callable[[str, str], None]
"""Takes a stream's name and labelled text."""


class Execution:
    """Each method runs phases on all ranks in step, and gives the last phase's result."""

    def __init__(
        self,
        fleet: Fleet,
        crew: Crew,
        timeout: float,
        *,
        live: bool,
        without: frozenset[int] = frozenset(),
        trace: bool = False,
        diagnose: bool = False,
        is_green: Callable[[PhaseResult], bool] = lambda result: False,
    ) -> None:
        self._fleet = fleet
        self._crew = crew
        self._timeout = timeout
        self._live = live
        self._trace, self._diagnose = trace, diagnose
        self._is_green = is_green
        self._diagnosis = Watch([rank.files.trace for rank in crew.ranks], checks=diagnose)
        self._supervisor = Supervisor(
            crew.ranks, self._tick, self._diagnosis if trace else None, is_green
        )
        self._supervisor.absent.update(without)
        self._supervisor.failed.update(without)
        self._new = [rank for rank in crew.ranks if not rank.started]
        self._phase: Phase = "leave"
        self._deadline: float | None = None
        self._has_failed = bool(without)
        self._is_red = self._was_stopped = False
        self._has_tags = True
        self._store: str | None = None
        self._torn_down: PhaseResult | None = None
        self.is_over = False
        self.reports: list[Report] = []
        """The ranks' reports that have not been passed on yet."""

    def set_up(
        self, test: TestKey, portrait: Portrait | None, case: Case, seating: Seating, seed: int
    ) -> PhaseResult:
        start_timeout = self._fleet.site.start_timeout
        result = self._watch("start", start_timeout, start_timeout)
        if self._has_failed:
            return result
        for rank in self._new:
            # What a spawned rank printed while collecting, the controller has printed too.
            rank.files.skip()
        self._new = []
        self._has_tags = case.backend.supports("tags")
        leader, limit = self._fleet.leader, self._group_seconds
        folder = self._fleet.site.new_path("world")
        self._store = f"{folder}.store"
        self._phase = "join"
        for number, rank in enumerate(self._crew.ranks):
            job = Job(
                *(test, number, case.size, seed, self._timeout, limit, folder.name, self._trace),
                env={**(seating.env[number] if seating.env else {}), **case.env},
                device=seating.devices[number] if seating.devices else None,
                store_address=leader.store_address if leader else None,
                hosts=leader.cluster.hosts(case.size) if leader else 1,
                portrait=portrait,
            )
            rank.send(job)
            self._crew.last_tests[number] = test[1]
        result = self._watch("join", limit, limit)
        self._fleet.reap()
        if merge(result).outcome != "passed":
            return result
        self._deadline = time.monotonic() + self._timeout
        return self._step("setup")

    def call(self) -> PhaseResult:
        result = self._step("call")
        if not self._diagnose or merge(result).outcome != "passed":
            return result
        if not (finding := self._diagnosis.left_behind(has_tags=self._has_tags)):
            return result
        # A fixture's teardown may yet match the call. If it does not, the test is to blame.
        self._torn_down = self._step("teardown")
        if not self._diagnosis.left_behind(has_tags=self._has_tags):
            return result
        self._torn_down = dataclasses.replace(self._torn_down, finding=None, follows_failure=True)
        return self._note_failure(dataclasses.replace(result, finding=finding))

    def tear_down(self, next_test: TestKey | None) -> PhaseResult:
        keep = self._crew.isolation != "process" and not (self._has_failed or self._torn_down)
        result = self._torn_down
        if result is None and self._deadline is not None:
            result = self._step("teardown", next_test if keep else None)
            left_behind = self._diagnosis.left_behind(has_tags=self._has_tags)
            if left_behind and self._diagnose and not self._has_failed:
                result = self._note_failure(dataclasses.replace(result, finding=left_behind))
            keep = keep and not self._has_failed
            reports = [known.report for known in result.ranks if known.report]
            if not self._has_failed:
                self._crew.launcher.learn(reports[0].imported)
            if keep and self._crew.isolation == "none" and all(r.group_intact for r in reports):
                # With no trace, unequal counts are the only sign of a call that is still open.
                is_uneven = not self._trace and len({r.group_calls for r in reports}) > 1
                keep = not (left_behind or is_uneven or self._diagnosis.has_spoilt_a_group())
                if keep:
                    self.is_over = True
                    return result
        left = self.leave(exit=not keep)
        if self._store:
            with contextlib.suppress(OSError):
                os.unlink(self._store)
        if result is None or merge(result).outcome == "passed":
            return left
        return left if self._is_green(result) and merge(left).outcome == "failed" else result

    def leave(self, *, exit: bool, seconds: float | None = None) -> PhaseResult:
        limit = seconds or self._group_seconds
        # Destroying a group waits for its unfinished calls, which after a failure never finish.
        self._supervisor.send(Leave(limit, exit, not self._has_failed, self._is_red))
        result = self._watch("leave", limit, limit)
        if exit or self._has_failed:
            self._fleet.dismiss(self._crew)
        self.is_over = True
        return result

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
            self._fleet.patience = 0
            raise
        finally:
            for rank in self._crew.ranks:
                rank.kill()
            if not self.is_over:
                self._fleet.dismiss(self._crew)
            self.is_over = True

    def take_output(self, output: Output) -> None:
        if self._live:
            self._echo(unfinished=True)
        for stream in ("log",) if self._live else STREAMS:
            texts = [label(n, rank.files.take(stream)) for n, rank in enumerate(self._crew.ranks)]
            if any(texts):
                output(stream, "".join(texts))

    @property
    def _group_seconds(self) -> float:
        least = _LEAST_GROUP_SECONDS + len(self._crew.ranks)
        return least if self._is_red else max(self._timeout, least)

    def _step(self, phase: When, next_test: TestKey | None = None) -> PhaseResult:
        assert self._deadline is not None
        left, limit = self._deadline - time.monotonic(), self._timeout
        is_formality = self._was_stopped and self._is_red
        if is_formality or (self._has_failed and left < CLEAN_UP_SECONDS):
            left = limit = CLEAN_UP_SECONDS
        self._phase = phase
        self._supervisor.send(Step(phase, left, next_test))
        result = self._watch(phase, left, limit)
        if is_formality and result.expired:
            slow = name_ranks(known.rank for known in result.ranks if known.stopped)
            test = self._crew.last_tests[0]
            self._fleet.notes.append(f"{test}: teardown on {slow} was cut short after {limit:g} s")
            return dataclasses.replace(result, expired=None)
        return result

    def _watch(self, phase: Phase, seconds: float, limit: float) -> PhaseResult:
        self._phase = phase
        result = self._supervisor.watch(phase, seconds, limit)
        self._check_folder()
        busy = any(known.stopped for known in result.ranks)
        if phase != "start" and result.finding is None:
            finding = self._diagnosis.conclude(interrupted=busy) or edits.disagreement(result)
            result = dataclasses.replace(result, finding=finding)
        if busy or result.follows_failure or merge(result).outcome == "failed":
            statuses = self._diagnosis.statuses()
            stderr = "".join(rank.files.peek("stderr") for rank in self._crew.ranks)
            self._was_stopped |= busy
            result = self._note_failure(self._supervisor.stop(result))
            is_unexplained = {"crash", "hang"} & set(merge(result).kinds) and phase != "leave"
            if is_unexplained or phase in ("start", "join"):
                self._fleet.site.check_has_room()
            result = postmortem.annotate(result, self._diagnosis, statuses, stderr)
        self.reports += [known.report for known in result.ranks if known.report]
        return result

    def _note_failure(self, result: PhaseResult) -> PhaseResult:
        self._has_failed = True
        self._is_red = self._is_red or not self._is_green(result)
        if result.finding:
            self._supervisor.failed.update(range(result.size))
        self._diagnosis.stop_following()
        return result

    def _check_folder(self) -> None:
        # Ranks can end without it.
        if self._phase != "leave":
            self._fleet.site.check_exists()

    def _tick(self) -> None:
        self._check_folder()
        if self._live:
            self._echo()

    def _echo(self, *, unfinished: bool = False) -> None:
        for number, rank in enumerate(self._crew.ranks):
            if rank in self._new:
                continue
            for stream, target in (("stdout", sys.stdout), ("stderr", sys.stderr)):
                if text := rank.files.take_lines(stream, unfinished=unfinished):
                    encoding = target.encoding or "utf-8"
                    target.write(label(number, text).encode(encoding, "replace").decode(encoding))
                    target.flush()
