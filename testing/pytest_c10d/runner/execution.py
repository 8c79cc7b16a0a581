"""One test on its ranks, from starting them to letting them go."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable

from ..diagnosis.watch import Watch
from ..marker import Case
from . import edits, postmortem
from .files import STREAMS, label
from .fleet import Crew, Fleet
from .merge import merge
from .records import Job, Leave, Phase, PhaseResult, Report, Step, TestKey, When
from .seating import Seating
from .supervisor import Supervisor

_LEAST_GROUP_SECONDS = 20.0
"""Making and destroying the group is not the test's time, so a short deadline does not apply."""

Output = Callable[[str, str], None]
"""Takes a stream's name and labelled text."""


class Execution:
    """Each method runs phases on all ranks in step, and gives the last phase's result."""

    def __init__(
        self, fleet: Fleet, crew: Crew, timeout: float, *, live: bool, diagnose: bool = False
    ) -> None:
        self._fleet = fleet
        self._crew = crew
        self._timeout = timeout
        self._live = live
        self._diagnosis = Watch([rank.files.trace for rank in crew.ranks], checks=diagnose)
        on_tick = self._echo if live else lambda: None
        self._supervisor = Supervisor(crew.ranks, on_tick, self._diagnosis)
        self._new = [rank for rank in crew.ranks if not rank.started]
        self._deadline = 0.0
        self._has_failed = False
        self._store: str | None = None
        self.is_over = False
        self.reports: list[Report] = []
        """The ranks' reports that have not been passed on yet."""

    def set_up(
        self, test: TestKey, case: Case, seating: Seating, seed: int, *, trace: bool
    ) -> PhaseResult:
        start_timeout = self._fleet.site.start_timeout
        result = self._watch("start", start_timeout, start_timeout)
        if self.is_over:
            return result
        for rank in self._new:
            # What a spawned rank printed while collecting, the controller has printed too.
            rank.files.skip()
        self._new = []
        leader, limit = self._fleet.leader, self._group_seconds
        folder = self._fleet.site.new_path("world")
        self._store = f"{folder}.store"
        for number, rank in enumerate(self._crew.ranks):
            job = Job(
                *(test, number, case.size, seed, self._timeout, limit, folder.name, trace),
                env={**(seating.env[number] if seating.env else {}), **case.env},
                device=seating.devices[number] if seating.devices else None,
                store_address=leader.store_address if leader else None,
                hosts=leader.cluster.hosts(case.size) if leader else 1,
            )
            rank.send(job)
        result = self._watch("join", limit, limit)
        self._fleet.reap()
        if self.is_over or merge(result).outcome != "passed":
            return result
        self._deadline = time.monotonic() + self._timeout
        return self._step("setup")

    def call(self) -> PhaseResult:
        return self._step("call")

    def tear_down(self, next_test: TestKey | None) -> PhaseResult:
        keep = self._crew.isolation != "process" and not self._has_failed
        result = self._step("teardown", next_test if keep else None)
        if self.is_over:
            return result
        reports = [known.report for known in result.ranks if known.report]
        self._crew.launcher.learn(reports[0].imported)
        if keep and self._crew.isolation == "none" and all(r.group_intact for r in reports):
            self.is_over = True
            return result
        left = self.leave(exit=not keep)
        if self._store:
            with contextlib.suppress(OSError):
                os.unlink(self._store)
        return result if merge(left).outcome == "passed" else left

    def leave(self, *, exit: bool) -> PhaseResult:
        limit = self._group_seconds
        for rank in self._crew.ranks:
            rank.send(Leave(limit, exit, destroy=not self._has_failed))
        result = self._watch("leave", limit, limit)
        if exit:
            self._dismiss()
        self.is_over = True
        return result

    def abandon(self) -> None:
        """The controller was interrupted."""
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
        return max(self._timeout, _LEAST_GROUP_SECONDS + len(self._crew.ranks))

    def _step(self, phase: When, next_test: TestKey | None = None) -> PhaseResult:
        if self._deadline == 0.0:
            self._deadline = time.monotonic() + self._timeout
        left = self._deadline - time.monotonic()
        for rank in self._crew.ranks:
            rank.send(Step(phase, left, next_test))
        return self._watch(phase, left, self._timeout)

    def _watch(self, phase: Phase, seconds: float, limit: float) -> PhaseResult:
        result = self._supervisor.watch(phase, seconds, limit)
        busy = len(result.ranks) < result.size or result.expired is not None
        if phase != "start" and result.finding is None:
            finding = self._diagnosis.conclude(interrupted=busy) or edits.disagreement(result)
            result = dataclasses.replace(result, finding=finding)
        if merge(result).outcome == "failed":
            self._has_failed = True
            statuses = self._diagnosis.statuses()
            stderr = "".join(rank.files.peek("stderr") for rank in self._crew.ranks)
            # After any other phase the ranks may hold different fixtures, or be gone.
            if phase != "call" or busy or any(known.exited for known in result.ranks):
                result = self._supervisor.stop(result)
                self._dismiss()
            result = postmortem.annotate(result, self._diagnosis, statuses, stderr)
        self.reports += [known.report for known in result.ranks if known.report]
        return result

    def _dismiss(self) -> None:
        if self.is_over:
            return
        if rest := self._fleet.rest_of_pool(self._crew):
            # They took no part in this test, but hold fixtures and coverage from earlier ones.
            supervisor = Supervisor(rest)
            for rank in rest:
                rank.send(Leave(_LEAST_GROUP_SECONDS, exit=True))
            supervisor.watch("leave", _LEAST_GROUP_SECONDS, _LEAST_GROUP_SECONDS)
        self._fleet.dismiss(self._crew)
        self.is_over = True

    def _echo(self, *, unfinished: bool = False) -> None:
        for number, rank in enumerate(self._crew.ranks):
            if rank in self._new:
                continue
            for stream, target in (("stdout", sys.stdout), ("stderr", sys.stderr)):
                if text := rank.files.take_lines(stream, unfinished=unfinished):
                    encoding = target.encoding or "utf-8"
                    target.write(label(number, text).encode(encoding, "replace").decode(encoding))
                    target.flush()
