"""Diagnoses ranks while they run, by reading their traces as the traces grow."""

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
"""How many batches of each trace one look reads at most.

The limit keeps the deadline in force for ranks that write faster than the watch reads.
"""
_FRESH_SAMPLES = 3
"""How many more equal samples of each rank's status show that all were true at one moment."""
_DWELL = 1.0
"""The seconds for which the ranks must stand still, before a wait that is not proven counts."""
_IDLE_CPU_SHARE = 0.1
_TIMEOUT_WORTH_AWAITING = 10.0
_LAST_SECONDS = 3.0
_SECONDS_TO_NOTICE_AN_EXIT = 3.0
"""How long a backend gets to raise after a peer has exited.

If it has not raised by then, it waits in a store, or does not see the closed connection.
"""

Hold = Literal["free", "suspected", "hang up", "stop"]
"""Whether failed ranks hold up the busy ranks, and if so, what would end that.

With "free" they do not, and with "suspected" it is too early to tell. With "hang up", the failed
ranks should break their connections. With "stop", every busy rank only waits for them, and should
be stopped if breaking the connections does not free it.
"""


class Trace(Protocol):
    """The source of one rank's records and status."""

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
        """Whether new calls are still matched. They are not once the ranks are out of step."""
        self.is_patient = False
        """Whether to look for a deadlock only as the deadline nears."""
        self.log = CallLog(len(traces), has_tags=has_tags)
        self._replay = Replay(rules, len(traces))
        self._replicas = ReplicaLog(rules)
        self._facts = FactLog(rules)
        self.warnings: list[Harm] = []
        """The harms to training that do not fail the run, and that have not been reported yet."""
        self.departed: Mapping[int, Departure] = {}

    def look(self, finished: Collection[int], seconds_left: float) -> Finding | None:
        """Returns the deadlock or mismatch that has now stood long enough, or None.

        Call it often while a phase runs. `finished` are the ranks that have reported the phase.
        """
        # The statuses are read first, so that the log has every call that they speak of.
        statuses = self.statuses()
        is_still = self.read() and all(
            status.state != "running"
            and (status.state == "finished") == (rank in finished or rank in self.departed)
            for rank, status in enumerate(statuses)
        )
        is_due = not self.is_patient or seconds_left < _LAST_SECONDS
        for rank, status in enumerate(statuses):
            self.log.settle_taken(rank, status.taken)
        found = self.log.found_mismatch() if self.is_following else None
        if found and found.is_between_threads:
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
            # When ranks disagree on a new group's members, whether they wait, and for whom,
            # depends on which rank came first to the store.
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
        """Returns how far the failed ranks hold up the busy ranks.

        Call it often while some ranks have failed and others are busy.
        """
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
        lacks_samples = any(
            status.sample - first.sample < _FRESH_SAMPLES for _, first, status in pairs
        )
        # Without the log, a call that is merely slow looks like a wait for a failed rank.
        may_be_slow = waited < _DWELL and not self.is_following
        if lacks_samples or may_be_slow:
            return "suspected" if at_least == "free" else at_least
        if not all(_is_waiting(first, status, rank in owed) for rank, first, status in pairs):
            self._first_held = now
            return at_least
        may_end = any(_may_end(status, seconds_left) for status in now.values())
        return "hang up" if may_end or waited < _DWELL else "stop"

    def stop_following(self) -> None:
        """Stops matching calls. They prove nothing once a failure has put the ranks out of step."""
        self.read()
        self.is_following = False
        self._first_held = {}

    def conclude(self, busy: Collection[int]) -> Mismatch | None:
        """Reads the rest of the traces, and returns any mismatch that has not been reported.

        Call it when a phase has ended, or has been given up with some ranks still `busy`.
        """
        self._first = []
        self._first_held = {}
        while not (self.read() or busy):
            pass
        self.log.settle([rank for rank in busy if self._traces[rank].status().state == "running"])
        return self._mismatch()

    def violations(
        self, ended: Mapping[int, Sequence[Failure]], is_whole: bool
    ) -> Violations | Drift | Harm | None:
        """Returns what the rules have found that fails the phase. Lesser harms go to `warnings`.

        `ended` has the failures of each rank that has ended the phase. `is_whole` says that all
        ranks have passed it.
        """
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
        """Returns a record of each thing that the checks could not look at."""
        return [*self.log.unchecked, *self._replay.unchecked(), *self._replicas.unchecked()]

    def statuses(self) -> list[Status]:
        """Returns each rank's status. A rank that has departed counts as finished."""
        statuses = [trace.status() for trace in self._traces]
        for rank, how in self.departed.items():
            groups = self.log.group_states.get(rank, {})
            statuses[rank] = Status("finished", how, groups=groups, is_frozen=how == "froze")
        return statuses

    def read(self) -> bool:
        """Takes in each rank's new records in turn, and tells whether it has read them all."""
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
        """Returns the log's mismatch, unless there is none or it has been returned before."""
        found = None if self._has_told_mismatch else self.log.found_mismatch()
        self._has_told_mismatch |= found is not None
        return found


def _progress(statuses: dict[int, Status]) -> dict[int, object]:
    return {rank: status.progress for rank, status in statuses.items()}


def _is_waiting(first: Status, now: Status, is_owed: bool) -> bool:
    """Tells whether a blocked rank has really waited between two samples, and not worked.

    `is_owed` says that the rank has made a call which a failed rank has not matched.
    """
    if now.blocked_in == "device":
        # A wait for a GPU's stream keeps the processor busy, which tells it from a sleep.
        return is_owed and not _is_idle(first, now)
    return now.blocked_in != "torch" or _is_idle(first, now)


def _may_end(status: Status, seconds_left: float) -> bool:
    """Tells whether a wait may end without the failed ranks, as by its own timeout.

    The rank may then go on to an error of its own.
    """
    soon = min(seconds_left, _TIMEOUT_WORTH_AWAITING)
    times_out = status.gives_up_in is not None and status.gives_up_in < soon
    return times_out or (status.has_help and not status.peers)


def _is_idle(first: Status, now: Status) -> bool:
    """Tells whether a rank has hardly used its processor between two samples.

    A rank that is moving data or computing does use it.
    """
    return now.cpu - first.cpu < _IDLE_CPU_SHARE * (now.clock - first.clock)
