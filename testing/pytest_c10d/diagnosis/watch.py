from collections.abc import Collection, Mapping, Sequence
from typing import Literal, Protocol

from ..protocol.reports import Departure, Failure
from ..protocol.rules import Rule
from ..protocol.trace import Batch, Status, Unchecked
from . import blocked_peers, deadlock, unmatched
from .call_log import CallLog
from .drift import ReplicaLog
from .findings import Deadlock, Drift, Finding, Harm, Mismatch, Violations
from .rules.replay import Replay
from .training import FactLog

_MOST_BATCHES = 16
"""In one look, so that ranks which write faster than this reads still meet their deadline."""
_FRESH_SAMPLES = 3
"""If so many of each rank's statuses are equal, there was a moment when all held at once."""
_DWELL = 1.0
_IDLE_CPU_SHARE = 0.1
_TIMEOUT_WORTH_AWAITING = 10.0
_LAST_SECONDS = 3.0
_SECONDS_TO_NOTICE_AN_EXIT = 3.0
"""A backend that has not raised by then waits in a store, or does not see a closed connection."""

Hold = Literal["free", "suspected", "hang up", "stop"]
"""Whether failed ranks hold up the rest, and if so, what would end that."""


class Trace(Protocol):
    """Where one rank's records and status are read."""

    def read(self) -> Batch: ...
    def status(self) -> Status: ...


class Watch:
    """Follows the traces of running ranks, and decides when a suspicion has stood long enough."""

    def __init__(
        self, traces: Sequence[Trace], rules: Collection[Rule] = (), *, has_tags: bool = True
    ) -> None:
        self._traces = traces
        self._first: list[Status] = []
        self._has_told_mismatch = False
        self._first_held: dict[int, Status] = {}
        self.is_following = True
        self.is_patient = False
        """Look for a deadlock only as the deadline nears."""
        self.log = CallLog(len(traces), has_tags=has_tags)
        self._replay = Replay(rules, len(traces))
        self._replicas = ReplicaLog(rules)
        self._facts = FactLog(rules)
        self.warnings: list[Harm] = []
        """What the rules of training have found that does not fail the run, until it is told."""
        self.departed: Mapping[int, Departure] = {}

    def look(self, finished: Collection[int], seconds_left: float) -> Finding | None:
        """Call it often while a phase runs. `finished` are the ranks that have reported it."""
        # Statuses first, so that the log has every call that they speak of.
        statuses = self.statuses()
        is_still = self.read() and all(
            status.state != "running"
            and (status.state == "finished") == (rank in finished or rank in self.departed)
            for rank, status in enumerate(statuses)
        )
        is_due = not self.is_patient or seconds_left < _LAST_SECONDS
        for rank, status in enumerate(statuses):
            self.log.settle_taken(rank, status.taken)
        if self.is_following and (found := self.log.found_mismatch()) and found.is_between_threads:
            # Ranks with busy threads never stand still, so no deadlock would be proven.
            return self._mismatch()
        if not (self.is_following and is_still and is_due):
            self._first = []
            return None
        if [status.progress for status in self._first] != [s.progress for s in statuses]:
            self._first = statuses
        pairs = list(zip(self._first, statuses, strict=True))
        living = [pair for rank, pair in enumerate(pairs) if rank not in self.departed]
        if any(now.sample - first.sample < _FRESH_SAMPLES for first, now in living):
            return None
        self.log.settle()
        if self.log.mismatch and self.log.mismatch.aspect == "making":
            # Whether such ranks wait, and for whom, depends on who came first to the store.
            return self._mismatch()
        stuck = deadlock.find(self.log, statuses, seconds_left)
        # The backend may notice a dead member at any moment, and raise.
        dead = {rank for rank, how in self.departed.items() if how != "froze"}
        if dead and any(dead.intersection(one.group[0] or dead) for one in stuck):
            has_ended_well = all(self.departed[rank] == "exited" for rank in dead)
            waited = min(now.clock - first.clock for first, now in living)
            if not has_ended_well or waited < _SECONDS_TO_NOTICE_AN_EXIT:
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
        return Deadlock(stuck, statuses, self.log.found_mismatch(), self.log.history())

    def hold(self, failed: Collection[int], busy: Collection[int], seconds_left: float) -> Hold:
        """Call it often while some ranks have failed and others are busy."""
        now = {rank: self._traces[rank].status() for rank in busy}
        if not self.read():
            return "suspected"
        self.log.settle()
        owed = blocked_peers.left_waiting(failed, self.log).intersection(busy)
        at_least: Hold = "hang up" if owed and self.is_following else "free"
        if not blocked_peers.all_wait_for(failed, now, self.log if self.is_following else None):
            self._first_held = {}
            return at_least
        if _progress(self._first_held) != _progress(now):
            self._first_held = now
        pairs = [(rank, self._first_held[rank], status) for rank, status in now.items()]
        waited = min(status.clock - first.clock for _, first, status in pairs)
        # Without the log, a call that is merely slow looks the same.
        if any(status.sample - first.sample < _FRESH_SAMPLES for _, first, status in pairs) or (
            waited < _DWELL and not self.is_following
        ):
            return "suspected" if at_least == "free" else at_least
        if not all(_is_waiting(first, status, rank in owed) for rank, first, status in pairs):
            self._first_held = now
            return at_least
        may_end = any(_may_end(status, seconds_left) for status in now.values())
        return "hang up" if may_end or waited < _DWELL else "stop"

    def stop_following(self) -> None:
        """After a failure has put the ranks out of step, their further calls prove nothing."""
        self.read()
        self.is_following, self._first_held = False, {}

    def conclude(self, busy: Collection[int]) -> Mismatch | None:
        """Call it when a phase has ended, or has been given up with ranks still `busy`."""
        self._first, self._first_held = [], {}
        while not (self.read() or busy):
            pass
        self.log.settle([rank for rank in busy if self._traces[rank].status().state == "running"])
        return self._mismatch()

    def violations(
        self, ended: Mapping[int, Sequence[Failure]], is_whole: bool
    ) -> Violations | Drift | Harm | None:
        """Of the ranks that have `ended` a phase. `is_whole` says that all have passed it."""
        found = self._replay.take({*ended, *self.departed})
        for rank, failures in ended.items():
            found += self._replay.missing_handles(rank, failures)
        if is_whole and self._replay.has_news and not unmatched.find(self.log):
            found += self._replay.run()
        drift = self._replicas.take(is_whole=is_whole)
        harms = self._facts.take() if is_whole else []
        certain = drift or next((harm for harm in harms if harm.is_certain), None)
        self.warnings += (harm for harm in harms if harm is not certain)
        return Violations(found) if found else certain

    def unchecked(self) -> list[Unchecked]:
        return [*self.log.unchecked, *self._replay.unchecked(), *self._replicas.unchecked()]

    def statuses(self) -> list[Status]:
        statuses = [trace.status() for trace in self._traces]
        for rank, how in self.departed.items():
            groups = self.log.group_states.get(rank, {})
            statuses[rank] = Status("finished", how, groups=groups, is_frozen=how == "froze")
        return statuses

    def read(self) -> bool:
        """Takes in the new records, from each rank in turn. False if some are still unread."""
        for _ in range(_MOST_BATCHES):
            batches = [trace.read() for trace in self._traces]
            for rank, batch in enumerate(batches):
                if batch.lost:
                    self._replicas.has_lost_records = True
                    self.log.lose_track(
                        "calls made faster than they could be read, and later sends and receives"
                    )
                for record in batch.records:
                    self._replay.add(rank, record)
                    self._replicas.add(rank, record)
                    self._facts.add(rank, record)
                    if self.is_following:
                        self.log.add(rank, record)
            if not any(batch.has_more for batch in batches):
                return True
        return False

    def _mismatch(self) -> Mismatch | None:
        found = None if self._has_told_mismatch else self.log.found_mismatch()
        self._has_told_mismatch |= found is not None
        return found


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
