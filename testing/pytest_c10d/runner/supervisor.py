"""Watches a test's ranks through one phase, and stops them when it goes wrong."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import get_args

from ..diagnosis.watch import Watch
from ..words import name_ranks
from .launch.base import RankProcess
from .merge import lost_peer
from .records import Exited, Leave, Phase, PhaseResult, RankResult, Report, Step, When

_TICK = 0.05
_GRACE = 1.0
"""After a failure, how long peers may take to fail alike before the others are let go."""
_STOP_PEERS = 0.7
"""After that, how long they have to notice and report before they are killed."""
_CLEAN_UP = 5.0
"""How long teardown may take once the test has been stopped."""
_STACK_WAIT = 1.5
_MOST_WAITABLES = 60
"""Windows' limit. Any ranks beyond it are heard at the next tick."""


class Supervisor:
    def __init__(
        self,
        ranks: Sequence[RankProcess],
        on_tick: Callable[[], None] = lambda: None,
        diagnosis: Watch | None = None,
    ) -> None:
        self._ranks = ranks
        self._diagnosis = diagnosis
        self._on_tick = on_tick

    def watch(self, phase: Phase, seconds: float, limit: float) -> PhaseResult:
        """Wait until every rank has reported the phase, or waiting has lost its point.

        `seconds` is what is left of `limit`.
        """
        results: dict[int, RankResult] = {}
        if phase == "start":
            results = {n: RankResult(n, Report(phase)) for n, r in self._numbered() if r.started}
        deadline = time.monotonic() + seconds
        give_up: float | None = None
        next_look = time.monotonic() + _TICK
        while True:
            now = time.monotonic()
            self._collect(phase, results)
            if len(results) == len(self._ranks):
                return self._result(phase, results)
            if give_up is None and any(map(_is_trouble, results.values())):
                give_up = now + _GRACE
            if give_up is not None and now >= give_up:
                return self._result(phase, results)
            if give_up is None and now >= deadline:
                return self._expire(phase, results, limit)
            if self._diagnosis and phase in get_args(When) and now >= next_look:
                next_look = now + _TICK
                if finding := self._diagnosis.look(results, deadline - now):
                    return dataclasses.replace(self._result(phase, results), finding=finding)
            self._sleep([rank for n, rank in self._numbered() if n not in results])

    def stop(self, result: PhaseResult) -> PhaseResult:
        """End every rank, letting those that can tear down. Adds what they say meanwhile."""
        results = {known.rank: known for known in result.ranks}
        busy = {n for n, known in results.items() if not (known.report or known.exited)}
        busy |= set(range(len(self._ranks))) - set(results)
        self._dismiss(result.phase)
        # A rank that is waiting for a dismissed peer gets an error soon, and can then clean up.
        hopeless = result.expired is not None or result.phase == "start"
        hopeless |= len(busy) == len(self._ranks)
        kill_busy = time.monotonic() + (0 if hopeless else _STOP_PEERS)
        kill_all = kill_busy + _CLEAN_UP
        alive = dict(self._numbered())
        notes: dict[str, list[int]] = {}
        while alive and time.monotonic() < kill_all:
            if time.monotonic() >= kill_busy:
                for number in busy & set(alive):
                    alive.pop(number).kill()
            for number, rank in list(alive.items()):
                event = rank.receive()
                if number in busy and event and not hopeless:
                    busy.discard(number)
                    results[number] = dataclasses.replace(self._record(number, event), late=True)
                elif isinstance(event, Report) and not lost_peer(RankResult(number, event)):
                    for failure in event.failures:
                        notes.setdefault(failure.message, []).append(number)
                if isinstance(event, Exited):
                    del alive[number]
            self._sleep(list(alive.values()))
        for rank in alive.values():
            rank.kill()
        told = [f"Then {name_ranks(who)} failed to clean up: {text}" for text, who in notes.items()]
        if alive:
            told.append(f"Teardown on {name_ranks(alive)} was cut short after {_CLEAN_UP:g} s.")
        return dataclasses.replace(result, ranks=tuple(results.values()), notes=tuple(told))

    def _dismiss(self, phase: Phase) -> None:
        for rank in self._ranks:
            if phase in ("join", "setup", "call"):
                rank.send(Step("teardown", 2 * _CLEAN_UP))
            # Destroying a group waits for its unfinished calls, which now never finish.
            rank.send(Leave(2 * _CLEAN_UP, exit=True, destroy=False))

    def _numbered(self) -> "enumerate[RankProcess]":
        return enumerate(self._ranks)

    def _collect(self, phase: Phase, results: dict[int, RankResult]) -> None:
        for number, rank in self._numbered():
            known = results.get(number)
            # One that has reported may still die while it waits for the rest, unless it may go.
            if known and (known.exited or phase == "leave"):
                continue
            event = rank.receive()
            if isinstance(event, Report):
                assert event.phase == phase, f"rank {number} reported {event.phase} in {phase}"
                rank.started = True
            if event:
                fresh = self._record(number, event)
                results[number] = (
                    dataclasses.replace(fresh, report=known.report) if known else fresh
                )

    def _record(self, number: int, event: Report | Exited) -> RankResult:
        if isinstance(event, Report):
            return RankResult(number, event)
        return RankResult(number, exited=event, stack=self._ranks[number].files.stack())

    def _result(self, phase: Phase, results: dict[int, RankResult]) -> PhaseResult:
        return PhaseResult(phase, len(self._ranks), tuple(results.values()))

    def _expire(self, phase: Phase, results: dict[int, RankResult], limit: float) -> PhaseResult:
        """Each busy rank dumps its own stack at the deadline. Wait until those are whole."""
        busy = [number for number in range(len(self._ranks)) if number not in results]
        stacks: list[str] = []
        give_up = time.monotonic() + _STACK_WAIT
        while True:
            before, stacks = stacks, [self._ranks[number].files.stack() for number in busy]
            if (all(stacks) and stacks == before) or time.monotonic() > give_up:
                break
            time.sleep(0.02)
        results |= {n: RankResult(n, stack=stack) for n, stack in zip(busy, stacks, strict=True)}
        return dataclasses.replace(self._result(phase, results), expired=limit)

    def _sleep(self, ranks: Sequence[RankProcess]) -> None:
        self._on_tick()
        if not ranks:
            return
        each = [rank.waitables() for rank in ranks]
        # A rank with nothing to wait on has closed its channel, and its exit is about to show.
        timeout = _TICK if all(each) else 0.002
        if waitables := list({id(one): one for several in each for one in several}.values()):
            wait(waitables[:_MOST_WAITABLES], timeout)
        else:
            time.sleep(timeout)


def _is_trouble(result: RankResult) -> bool:
    return bool(result.exited or (result.report and result.report.outcome == "failed"))
