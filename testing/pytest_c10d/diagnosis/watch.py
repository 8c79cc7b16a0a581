"""Follows one test's traces from outside, and decides when a suspicion has stood long enough."""

from collections.abc import Collection, Sequence
from typing import Protocol

from . import deadlock, wording
from .ledger import Ledger
from .records import Finding, Status
from .ring import News

_FRESH_SAMPLES = 3
"""From each rank, all unchanged: then there was a moment when all of them held at once."""
_DWELL = 1.0
_IDLE_CPU_SHARE = 0.1


class Trace(Protocol):
    def news(self) -> News: ...
    def status(self) -> Status: ...


class Watch:
    def __init__(self, traces: Sequence[Trace], *, checks: bool) -> None:
        self._traces = traces
        self._checks = checks
        self._first: list[Status] = []
        self._has_told_mismatch = False
        self.ledger = Ledger(len(traces))

    def look(self, finished: Collection[int], seconds_left: float) -> Finding | None:
        """Call it often while a phase runs. `finished` are the ranks that have reported it."""
        # Statuses first, so that the ledger has every call that they speak of.
        statuses = self.statuses()
        self._read()
        is_still = all(
            status.state != "running" and (status.state == "finished") == (rank in finished)
            for rank, status in enumerate(statuses)
        )
        if not (self._checks and is_still):
            self._first = []
            return None
        if [status.progress for status in self._first] != [s.progress for s in statuses]:
            self._first = statuses
        pairs = list(zip(self._first, statuses, strict=True))
        if any(now.sample - first.sample < _FRESH_SAMPLES for first, now in pairs):
            return None
        self.ledger.settle()
        stuck = deadlock.find(self.ledger, statuses, seconds_left)
        # One rank that can never move is not enough: the others might yet come to its aid.
        if not (stuck and all(one.proven for one in stuck)):
            if any(now.clock - first.clock < _DWELL for first, now in pairs):
                return None
            unproven = [pairs[one.rank] for one in stuck if not one.proven]
            if not stuck or not all(_is_idle(*pair) for pair in unproven):
                self._first = statuses
                return self._mismatch()
        self._has_told_mismatch = True
        return wording.deadlock(stuck, statuses, self.ledger)

    def conclude(self, *, interrupted: bool) -> Finding | None:
        """Call it when a phase has ended, or has been `interrupted` with ranks still busy."""
        self._first = []
        self._read()
        if not interrupted or all(status.state != "running" for status in self.statuses()):
            self.ledger.settle()
        return self._mismatch() if self._checks else None

    def statuses(self) -> list[Status]:
        return [trace.status() for trace in self._traces]

    def _mismatch(self) -> Finding | None:
        if self.ledger.mismatch is None or self._has_told_mismatch:
            return None
        self._has_told_mismatch = True
        return wording.mismatch(self.ledger.mismatch, self.ledger)

    def _read(self) -> None:
        for rank, trace in enumerate(self._traces):
            news = trace.news()
            if news.lost:
                self.ledger.lose_track()
            for record in news.records:
                self.ledger.add(rank, record)


def _is_idle(first: Status, now: Status) -> bool:
    """A rank that is moving data or computing uses its processor."""
    return now.cpu - first.cpu < _IDLE_CPU_SHARE * (now.clock - first.clock)
