"""Diagnoses one default group of processes that pytest did not start as ranks, by their traces."""

from collections.abc import Collection, Sequence
from typing import Generic, TypeVar

from ..diagnosis import unmatched
from ..diagnosis.findings import Deadlock, Finding, OpenCall, Unmatched
from ..diagnosis.watch import Watch
from ..protocol.rules import Rule
from ..protocol.trace import Status
from .members import Member

_TIMEOUT_WORTH_AWAITING = 30.0
"""The longest timeout, in seconds, that a test is assumed to wait out on purpose."""
_NOT_WHOLE = "unmatched calls and their order, since a process was still running or had been killed"


_M = TypeVar("_M", bound=Member, covariant=True)


class World(Generic[_M]):
    """The processes of one default group, all known and in rank order, and their diagnosis."""

    def __init__(self, members: Sequence[_M], rules: Collection[Rule], is_diagnosed: bool) -> None:
        self.members = members
        self._is_diagnosed = is_diagnosed
        self.rules = frozenset(rules)
        self.watch = Watch(members, self.rules)
        self.tracebacks: dict[int, str] = {}
        self._is_out_of_step = False

    def look(
        self, open_tasks: int | None, seconds: float = _TIMEOUT_WORTH_AWAITING
    ) -> Finding | None:
        """Returns what has gone wrong so far, or None if nothing has.

        A wait that will time out within `seconds` may yet end well, and is not reported.
        `open_tasks` is the number of unfinished tasks in pytest's pools, or None if pytest is not
        waiting for them.
        """
        if not self._is_diagnosed:
            self.watch.read()
            return None
        statuses = self.watch.statuses()
        gone = [rank for rank, one in enumerate(self.members) if one.has_left()]
        # A member that has left but is still alive might yet make a call, as from an exit handler.
        self.watch.departed = {n: "died" if self.members[n].is_alive() else "exited" for n in gone}
        idle = [
            rank
            for rank, status in enumerate(statuses)
            if status.state == "finished" and rank not in gone
        ]
        busy = len(self.members) - len(gone) - len(idle)
        # An idle worker may get another task, unless every task that pytest waits for is held by a
        # busy member of this world.
        finished = idle if open_tasks == busy else []
        if not busy:
            self.watch.read()
            # Gloo aborts on some mismatches, and a pool then waits for ever for its lost task.
            return self.watch.conclude(()) if self._has_lost_a_member() else None
        return self.watch.look(finished, seconds)

    def conclude(self) -> Finding | None:
        """Returns what the traces show to be wrong at the end of one of pytest's phases, or None.

        Members that are still at work are left to go on.
        """
        watch = self.watch
        ranks = range(len(self.members))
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
        """Returns the open calls of ranks that raised after their peers had left in good order.

        Such a call raises an error about a broken connection. None means that there is no such
        call.
        """
        log = self.watch.log
        everyone = range(len(self.members))
        found = []
        left = [n for n in everyone if self.members[n].has_accounted and n not in self.tracebacks]
        open_calls = log.open_calls() if self._is_diagnosed else ()
        for rank, call in open_calls:
            assert call.group is not None
            members = (call.group[0] or everyone) if call.peer is None else [call.peer]
            absent = tuple(n for n in members if n not in log.issuers(call.group, call.position))
            if rank in self.tracebacks and absent and set(absent) <= set(left):
                found.append(OpenCall(rank, call, call.group, absent))
        return Unmatched(found, log.history()) if found else None

    def wait_for_the_finished(self) -> Deadlock | None:
        """Returns the calls of `calls_left_by_peers` as a deadlock, or None if there are none.

        On a backend that does not notice a peer's exit, those calls would hang.
        """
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
        """Returns what could not be checked, in words, each with its `Unchecked.by_the_rules`."""
        gaps = [(one.what, one.by_the_rules) for one in self.watch.unchecked()]
        is_whole = all(one.has_accounted for one in self.members)
        return gaps if is_whole else [*gaps, (_NOT_WHOLE, False)]

    def note_tracebacks(self) -> None:
        """Collects the tracebacks that the members have left since the last call."""
        texts = enumerate(one.take_traceback() for one in self.members)
        self.tracebacks |= {rank: text for rank, text in texts if text}

    def begin_test(self) -> None:
        """Starts a new test, with a fresh diagnosis if all members are at rest.

        The calls of a pool that rests between tests are thus divided among those tests.
        """
        for one in self.members:
            one.has_worked = False
        if all(one.has_accounted for one in self.members):
            self.watch = Watch(self.members, self.rules)
            self.tracebacks = {}

    def can_go_on_after(self, finding: Finding) -> bool:
        """Tells whether the processes can serve another test after this finding.

        They cannot if they are stuck, have lost a member, or have a call open that the next call
        would meet.
        """
        is_at_rest = all(one.has_accounted for one in self.members)
        is_stuck = not is_at_rest and any(status.blocked_in for status in self.watch.statuses())
        return not (
            isinstance(finding, Deadlock | Unmatched) or is_stuck or self._has_lost_a_member()
        )

    def _has_lost_a_member(self) -> bool:
        """Tells whether a member has died without writing the final state of its groups."""
        return any(not (one.has_accounted or one.is_alive()) for one in self.members)
