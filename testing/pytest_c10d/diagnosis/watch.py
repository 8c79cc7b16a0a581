from collections.abc import Collection, Sequence
from typing import Literal, Protocol

from ..protocol.reports import Departure, Finding
from ..protocol.trace import Line, News, Status
from . import deadlock, dependence, obstacles, unmatched, wording
from .ledger import Ledger

_FRESH_SAMPLES = 3
"""From each rank, all unchanged: then there was a moment when all of them held at once."""
_DWELL = 1.0
_IDLE_CPU_SHARE = 0.1
_TIMEOUT_WORTH_AWAITING = 10.0
_LAST_SECONDS = 3.0

Hold = Literal["free", "suspected", "hang up", "stop"]
"""How far failed ranks hold up the rest, by what can be done about it."""


class Trace(Protocol):
    """Where one rank's records and status are read."""

    def news(self) -> News: ...
    def status(self) -> Status: ...


class Watch:
    """Follows one test's traces, and decides when a suspicion has stood long enough."""

    def __init__(self, traces: Sequence[Trace], *, checks: bool) -> None:
        self._traces = traces
        self._checks = checks
        self._first: list[Status] = []
        self._has_told_mismatch = False
        self._first_held: dict[int, Status] = {}
        self._is_following = True
        self._warnings_told = 0
        self.is_patient = False
        """Looks for a deadlock only as the deadline nears."""
        self.ledger = Ledger(len(traces))
        self.departed: dict[int, Departure] = {}

    def look(self, finished: Collection[int], seconds_left: float) -> Finding | None:
        """Call it often while a phase runs. `finished` are the ranks that have reported it."""
        # Statuses first, so that the ledger has every call that they speak of.
        statuses = self.statuses()
        self._read()
        finished = {*finished, *self.departed}
        is_still = all(
            status.state != "running" and (status.state == "finished") == (rank in finished)
            for rank, status in enumerate(statuses)
        )
        is_due = not self.is_patient or seconds_left < _LAST_SECONDS
        for rank, status in enumerate(statuses):
            self.ledger.settle_taken(rank, status.taken)
        if self._checks and self._is_following and self.ledger.has_mismatch_between_threads():
            # Ranks with busy threads never stand still, so no deadlock would be proven.
            return self._mismatch()
        if not (self._checks and self._is_following and is_still and is_due):
            self._first = []
            return None
        if [status.progress for status in self._first] != [s.progress for s in statuses]:
            self._first = statuses
        pairs = list(zip(self._first, statuses, strict=True))
        living = [pair for rank, pair in enumerate(pairs) if rank not in self.departed]
        if any(now.sample - first.sample < _FRESH_SAMPLES for first, now in living):
            return None
        self.ledger.settle()
        if self.ledger.mismatch and self.ledger.mismatch.aspect == "making":
            # Whether such ranks wait, and for whom, depends on who came first to the store.
            return self._mismatch()
        stuck = deadlock.find(self.ledger, statuses, seconds_left)
        # The backend may notice a dead member at any moment, and raise.
        dead = {rank for rank, how in self.departed.items() if how != "froze"}
        if any(dead.intersection(self._members(one)) for one in stuck):
            return None
        # One rank that can never move is not enough: the others might yet come to its aid.
        if not (stuck and all(one.proven for one in stuck)):
            if any(now.clock - first.clock < _DWELL for first, now in living):
                return None
            unproven = [pairs[one.rank] for one in stuck if not one.proven]
            if not stuck or not all(_is_idle(*pair) for pair in unproven):
                self._first = statuses
                return self._mismatch()
        self._has_told_mismatch = True
        return wording.deadlock(stuck, statuses, self.ledger)

    def hold(self, failed: Collection[int], busy: Collection[int], seconds_left: float) -> Hold:
        """Call it often while some ranks have failed and others are busy."""
        now = {rank: self._traces[rank].status() for rank in busy}
        self._read()
        self.ledger.settle()
        owed = {rank for rank in busy if dependence.is_owed(rank, failed, self.ledger)}
        at_least: Hold = "hang up" if owed and self._is_following else "free"
        if not dependence.all_wait_for(failed, now, self.ledger if self._is_following else None):
            self._first_held = {}
            return at_least
        if _progress(self._first_held) != _progress(now):
            self._first_held = now
        pairs = [(rank, self._first_held[rank], status) for rank, status in now.items()]
        waited = min(status.clock - first.clock for _, first, status in pairs)
        # Without the ledger, a call that is merely slow looks the same.
        if any(status.sample - first.sample < _FRESH_SAMPLES for _, first, status in pairs) or (
            waited < _DWELL and not self._is_following
        ):
            return "suspected" if at_least == "free" else at_least
        if not all(_is_waiting(first, status, rank in owed) for rank, first, status in pairs):
            self._first_held = now
            return at_least
        may_end = any(_may_end(status, seconds_left) for status in now.values())
        return "hang up" if may_end or waited < _DWELL else "stop"

    def stop_following(self) -> None:
        """After a failure has put the ranks out of step, their further calls prove nothing."""
        self._read()
        self._is_following = False
        self._first_held = {}

    def left_behind(self) -> Finding | None:
        """The calls that are unmatched now that a phase has ended, whether or not checks are on."""
        left = unmatched.find(self.ledger, self.departed)
        return wording.unmatched(left, self.ledger) if left else None

    def has_spoilt_a_group(self) -> bool:
        tallies = self.ledger.tallies.values()
        return any(s.gave_up and not s.destroyed for tally in tallies for s in tally.values())

    def take_warnings(self) -> list[tuple[str, Line]]:
        fresh = list(self.ledger.oversized.values())[self._warnings_told :] if self._checks else []
        self._warnings_told += len(fresh)
        return [(wording.oversized(send, receive), receive.call.line) for send, receive in fresh]

    def why_unproven(self, statuses: Sequence[Status]) -> str:
        return obstacles.explain(statuses, self.ledger) if self._checks else ""

    def conclude(self, busy: Collection[int]) -> Finding | None:
        """Call it when a phase has ended, or has been given up with ranks still `busy`."""
        self._first = []
        self._read()
        statuses = self.statuses() if busy else []
        self.ledger.settle(but_for=[rank for rank in busy if statuses[rank].state == "running"])
        return self._mismatch() if self._checks else None

    def statuses(self) -> list[Status]:
        statuses = [trace.status() for trace in self._traces]
        for rank, how in self.departed.items():
            groups = self.ledger.tallies.get(rank, {})
            statuses[rank] = Status("finished", groups=groups, is_frozen=how == "froze")
        return statuses

    def _members(self, stuck: deadlock.Stuck) -> Collection[int]:
        return stuck.group[0] or range(len(self._traces))

    def _mismatch(self) -> Finding | None:
        if self.ledger.mismatch is None or self._has_told_mismatch:
            return None
        self._has_told_mismatch = True
        return wording.mismatch(self.ledger.mismatch, self.ledger)

    def _read(self) -> None:
        for rank, trace in enumerate(self._traces if self._is_following else ()):
            news = trace.news()
            if news.lost:
                self.ledger.lose_track()
            for record in news.records:
                self.ledger.add(rank, record)


def _progress(statuses: dict[int, Status]) -> dict[int, object]:
    return {rank: status.progress for rank, status in statuses.items()}


def _is_waiting(first: Status, now: Status, is_owed: bool) -> bool:
    if now.blocked_in == "device":
        # A wait for a stream spins, which tells it from a sleep.
        return is_owed and not _is_idle(first, now)
    return now.blocked_in != "torch" or _is_idle(first, now)


def _may_end(status: Status, seconds_left: float) -> bool:
    """Whether a wait may end without the failed ranks, and the rank go on to an error."""
    soon = min(seconds_left, _TIMEOUT_WORTH_AWAITING)
    times_out = status.gives_up_in is not None and status.gives_up_in < soon
    return times_out or (status.has_help and not status.peers)


def _is_idle(first: Status, now: Status) -> bool:
    """A rank that is moving data or computing uses its processor."""
    return now.cpu - first.cpu < _IDLE_CPU_SHARE * (now.clock - first.clock)
