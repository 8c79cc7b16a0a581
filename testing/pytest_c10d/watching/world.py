"""One default group of processes that pytest did not start as ranks, seen through their traces."""

from collections.abc import Collection, Sequence
from typing import Generic, TypeVar

from ..diagnosis import unmatched
from ..diagnosis.findings import Deadlock, Finding, OpenCall, Unmatched
from ..diagnosis.watch import Watch
from ..protocol.rules import Rule
from ..protocol.trace import Status
from .members import Member

_TIMEOUT_WORTH_AWAITING = 30.0
"""A test may expect a call to time out. It would not wait for longer than this."""
_NOT_WHOLE = "unmatched calls and their order, since a process was still running or had been killed"


_M = TypeVar("_M", bound=Member, covariant=True)


class World(Generic[_M]):
    """Its members are all known, and in rank order."""

    def __init__(self, members: Sequence[_M], rules: Collection[Rule], is_diagnosed: bool) -> None:
        self.members, self._is_diagnosed = members, is_diagnosed
        self.rules = frozenset(rules)
        self.watch = Watch(members, self.rules)
        self.tracebacks: dict[int, str] = {}
        self._is_out_of_step = False

    def look(
        self, open_tasks: int | None, seconds: float = _TIMEOUT_WORTH_AWAITING
    ) -> Finding | None:
        """Looks for what has gone wrong so far. A wait that times out in `seconds` may end well.

        `open_tasks` are those of pytest's pools, if pytest is waiting for them.
        """
        if not self._is_diagnosed:
            self.watch.read()
            return None
        statuses = self.watch.statuses()
        gone = [rank for rank, one in enumerate(self.members) if one.has_left()]
        # One that is still alive might yet make a call, as from an exit handler.
        self.watch.departed = {n: "died" if self.members[n].is_alive() else "exited" for n in gone}
        idle = [
            rank
            for rank, status in enumerate(statuses)
            if status.state == "finished" and rank not in gone
        ]
        busy = len(self.members) - len(gone) - len(idle)
        # An idle worker gets no further task only if all that pytest waits for is stuck here.
        finished = idle if open_tasks == busy else []
        if not busy:
            self.watch.read()
            # Gloo aborts on some mismatches, and a pool then waits for ever for its lost task.
            return self.watch.conclude(()) if self._has_lost_a_member() else None
        return self.watch.look(finished, seconds)

    def conclude(self) -> Finding | None:
        """At the end of one of pytest's phases. Members that are still at work are left to it."""
        watch, ranks = self.watch, range(len(self.members))
        watch.read()
        done = [n for n in ranks if self.members[n].has_accounted or self.members[n].has_left()]
        mismatch = watch.conclude([rank for rank in ranks if rank not in done])
        self.note_tracebacks()
        has_accounts = all(one.has_accounted for one in self.members)
        is_whole = has_accounts and not (self.tracebacks or self._is_out_of_step)
        violations = watch.violations(dict.fromkeys(ranks, ()), is_whole=is_whole and not mismatch)
        left = unmatched.find(watch.log) if is_whole else None
        # After a rank's error, the calls that it has left open are no later test's fault.
        self._is_out_of_step |= has_accounts and not is_whole and bool(unmatched.find(watch.log))
        return (mismatch or violations or left) if self._is_diagnosed else violations

    def calls_left_by_peers(self) -> Unmatched | None:
        """Where a rank has left in good order, its peer's call raises a broken connection."""
        log, everyone, found = self.watch.log, range(len(self.members)), []
        left = [n for n in everyone if self.members[n].has_accounted and n not in self.tracebacks]
        for rank, call in log.open_calls() if self._is_diagnosed else ():
            assert call.group is not None
            members = (call.group[0] or everyone) if call.peer is None else [call.peer]
            absent = tuple(n for n in members if n not in log.issuers(call.group, call.position))
            if rank in self.tracebacks and absent and set(absent) <= set(left):
                found.append(OpenCall(rank, call, call.group, absent))
        return Unmatched(found, log.history()) if found else None

    def wait_for_the_finished(self) -> Deadlock | None:
        """Gives those calls as the deadlock that they are on a backend which notices no exit."""
        if not (left := self.calls_left_by_peers()):
            return None
        # A rank raises in the last of its open calls.
        stuck = {one.rank: one for one in left.calls}
        statuses = [Status("finished") for _ in self.members]
        for one in stuck.values():
            assert one.call is not None
            statuses[one.rank] = Status("waiting", line=one.call.line)
        return Deadlock(list(stuck.values()), statuses, None, left.history)

    def gaps(self) -> list[tuple[str, bool | None]]:
        gaps = [(one.what, one.by_the_rules) for one in self.watch.unchecked()]
        is_whole = all(one.has_accounted for one in self.members)
        return gaps if is_whole else [*gaps, (_NOT_WHOLE, False)]

    def note_tracebacks(self) -> None:
        texts = enumerate(one.take_traceback() for one in self.members)
        self.tracebacks |= {rank: text for rank, text in texts if text}

    def begin_test(self) -> None:
        """A pool that rests between tests has its calls divided among them."""
        for one in self.members:
            one.has_worked = False
        if all(one.has_accounted for one in self.members):
            self.watch, self.tracebacks = Watch(self.members, self.rules), {}

    def can_go_on_after(self, finding: Finding) -> bool:
        """Not if its processes are stuck, or have a call open that the next one would meet."""
        is_at_rest = all(one.has_accounted for one in self.members)
        is_stuck = not is_at_rest and any(status.blocked_in for status in self.watch.statuses())
        return not (
            isinstance(finding, Deadlock | Unmatched) or is_stuck or self._has_lost_a_member()
        )

    def _has_lost_a_member(self) -> bool:
        return any(not (one.has_accounted or one.is_alive()) for one in self.members)
