"""Decides whether the ranks are deadlocked, as a pure function of their calls and their statuses.

The idea
--------
Only a rank that moves can make the call which another rank waits for. So the ranks are deadlocked
if each has either finished, or waits for a call that some peer has not made. There is no need to
search for a circle of waits. A false alarm would fail a correct test, while a missed deadlock only
costs the wait until the deadline. So in every doubtful case the answer is "no deadlock".

There are two inputs. The `CallLog` has the calls that peers have not matched. Each rank's `Status`
has the call that the rank waits in, and how many collectives it has issued on each of its groups.
That count includes the collectives from torch's C++, which are not in the log.

The steps
---------
1. `find` gives up if any rank is running, or if a timeout will end a wait before the deadline.
2. For each rank that has not finished, `_Search.wait_of` names the peers that it waits for:

       The rank waits in    It waits for
       new_group            the members that have not made the group.
       a collective         the members whose call mismatches its own; or else those that have not
                            issued the collective at its position; or else those whose backend
                            shows another operation at that position (a "clash").
       a send or receive    its peer, if the log has not paired the call with its other half.
       torch's C++          the members that have not issued its last collective on some group, or
                            that have issued another operation there.

3. If some rank waits for nobody, its call may be about to finish, and there is no deadlock.

Proven and unproven waits
-------------------------
A wait is `proven` if no backend could end it without the missing peer. An all_reduce needs every
member, and a receive needs its send. But a backend that buffers may finish a send, or the root's
part of a broadcast, without the peer, and any backend may skip a call that has no data. A rank in
such a call may only be slow, so its wait is returned unproven. `Watch.look` reports a deadlock at
once if every wait is proven. Otherwise it first sees the unproven ranks stay idle for a second.

What the caller must ensure
---------------------------
- All the statuses were true at one moment. `Watch.look` waits until several samples are equal.
- The log was read after the statuses, so it has every call that they speak of.

Example
-------
Rank 0 waits in its third collective on the default group, an all_reduce at position 2. Rank 1 has
finished after two collectives, so it has not issued position 2. An all_reduce needs every member,
so `find` returns one `OpenCall`, for rank 0, with `waits_for=(1,)` and `proven=True`.
"""

import functools
from collections.abc import Sequence

from ..protocol.trace import ANY_SOURCE, NEW_GROUP, GroupKey, GroupState, Status, TracedCall
from .call_log import CallLog
from .findings import OpenCall

# No backend can finish these without hearing from every member.
_NEED_EVERYONE = ("all_reduce", "all_gather", "all_gather_single", "barrier")
_NEED_THE_ROOT = ("broadcast", "scatter")
_ROOT_NEEDS_EVERYONE = ("reduce", "gather")


def find(log: CallLog, statuses: Sequence[Status], seconds_left: float) -> list[OpenCall]:
    """Returns every unfinished rank's wait, if none of those waits can end before the deadline.

    Returns an empty list if any rank may still move.
    """
    if any(status.state == "running" for status in statuses):
        return []
    # If an open call times out before the deadline, a rank that waits for it gets an error in
    # time, even if the rank waits through a future or in a later call.
    if any(call.timeout and call.timeout < seconds_left for _, call in log.open_calls()):
        return []
    search = _Search(log, statuses, seconds_left)
    found = []
    for rank, status in enumerate(statuses):
        if status.state == "finished":
            continue
        times_out = status.gives_up_in is not None and status.gives_up_in < seconds_left
        stuck = None if times_out else search.wait_of(rank, status.call)
        if stuck is None or (status.is_issuing and not _cannot_return(stuck, status)):
            return []
        found.append(stuck)
    return found


def _cannot_return(stuck: OpenCall, status: Status) -> bool:
    """Tells whether a call that is still being issued is sure to block.

    Such a call may only be connecting, and need no peer after that. So only a blocking collective
    whose wait is proven counts.
    """
    is_collective = stuck.call is not None and stuck.call.position is not None
    return is_collective and status.is_blocking and stuck.proven


class _Group:
    """All members' states of one group.

    Its answers are cached, since every member asks for them.
    """

    def __init__(self, states: dict[int, GroupState | None]) -> None:
        self.members = tuple(states)
        self.never_made_by = tuple(rank for rank, state in states.items() if state is None)
        self._states = made = {rank: state for rank, state in states.items() if state}
        hidden = {state.hidden for state in made.values()}
        self.is_plain = len(hidden) == 1 and not any(state.destroyed for state in made.values())
        """Whether the members' counts can be compared, and no error is on its way.

        Every member has then made as many calls from C++, and no member has destroyed the group.
        """
        self.has_hidden_calls = any(hidden)
        self.behind = functools.cache(self._behind)
        self.clash = functools.cache(self._clash)

    def _behind(self, position: int) -> tuple[int, ...]:
        """Returns the members that have not issued the collective at this position."""
        states = self._states
        return tuple(r for r in self.members if r not in states or states[r].issued <= position)  # type: ignore[operator]

    def _clash(self, position: int, op: str) -> tuple[tuple[int, ...], str]:
        """Returns the members whose backend shows another operation at this position.

        The second value is the operation of the first such member.
        """
        oldest = ((rank, state.oldest_unfinished) for rank, state in self._states.items())
        others = {rank: it[1] for rank, it in oldest if it and it[0] == position and it[1] != op}
        return tuple(others), next(iter(others.values()), "")


class _Search:
    """Finds, for one rank at a time, the peers that the rank waits for."""

    def __init__(self, log: CallLog, statuses: Sequence[Status], seconds_left: float) -> None:
        self._log = log
        self._statuses = statuses
        self._seconds_left = seconds_left
        self._groups: dict[GroupKey, _Group | None] = {}
        self._disagreeing = functools.cache(self._find_disagreeing)
        self._unpaired = {(rank, call.serial) for rank, call in log.transfers}
        self._by_route = {(n, it.group, it.op, it.peer): it for n, it in [*log.transfers][::-1]}
        """The oldest open transfer for each rank, group, operation and peer, whatever its tag."""

    def wait_of(self, rank: int, call: TracedCall | None) -> OpenCall | None:
        """Returns the rank's wait with the peers that it waits for, or None if the wait may end.

        `call` is None if the rank waits inside torch's C++, and not in a traced call.
        """
        if call is None:
            return self._inside_torch(rank)
        if call.group is None:
            return None
        group = self._group(rank, call.group)
        if not group:
            return None
        stuck = OpenCall(rank, call, call.group, group.never_made_by)
        if call.op == NEW_GROUP:
            return stuck if stuck.waits_for else None
        if call.position is None:
            return self._transfer(stuck, call, group)
        if odd := self._mismatched_peers(rank, call):
            assert self._log.mismatch is not None
            return stuck._replace(waits_for=odd, proven=self._log.mismatch.aspect in ("op", "root"))
        if behind := group.behind(call.position):
            depends = (
                call.op in _NEED_EVERYONE
                or (call.op in _NEED_THE_ROOT and call.root in behind)
                or (call.op in _ROOT_NEEDS_EVERYONE and call.root == rank)
            )
            proven = depends and _has_data(call) and group.is_plain
            return stuck._replace(waits_for=behind, proven=proven)
        return self._with_clash(stuck, group)

    def _group(self, rank: int, key: GroupKey) -> _Group | None:
        """Returns all members' states of a group, or None if they cannot be relied on.

        They cannot if this rank does not list the group, or if any member's count is in doubt.
        """
        own = self._own_groups(rank).get(key)
        if own and key not in self._groups:
            states = {member: self._own_groups(member).get(key) for member in own.members}
            is_in_doubt = any(
                state.issued is None if state else not self._statuses[member].lists_all_groups
                for member, state in states.items()
            )
            self._groups[key] = None if is_in_doubt else _Group(states)
        return self._groups[key] if own else None

    def _own_groups(self, rank: int) -> dict[GroupKey, GroupState]:
        return self._statuses[rank].groups or {}

    def _mismatched_peers(self, rank: int, call: TracedCall) -> tuple[int, ...]:
        """Returns the peers whose call mismatches this rank's, at or before `call` on its group.

        A mismatch spoils the group, so it also explains a wait in a later call there.
        """
        mismatch = self._log.mismatch
        own = mismatch.calls.get(rank) if mismatch else None
        if not (mismatch and own and own.group == call.group and own.position is not None):
            return ()
        is_earlier = own.position <= (call.position or 0)
        return self._disagreeing(getattr(own, mismatch.aspect)) if is_earlier else ()

    def _find_disagreeing(self, value: object) -> tuple[int, ...]:
        """Returns the ranks of the mismatch whose calls have another value for its aspect."""
        assert self._log.mismatch is not None
        aspect = self._log.mismatch.aspect
        calls = self._log.mismatch.calls
        return tuple(sorted(rank for rank, it in calls.items() if getattr(it, aspect) != value))

    def _with_clash(self, stuck: OpenCall, group: _Group) -> OpenCall | None:
        """Returns the wait if a peer's backend shows another operation in its place, or None."""
        own = self._own_groups(stuck.rank)[stuck.group].oldest_unfinished
        if own is None:
            return None
        others, theirs = group.clash(*own)
        return stuck._replace(waits_for=others, clash=(own[1], theirs)) if others else None

    def _inside_torch(self, rank: int) -> OpenCall | None:
        """Returns the wait of a rank that stands still in torch's C++, or None if it may end.

        The call is not known, so the rank's last collective on each of its groups is tried.
        """
        found = None
        mismatch = self._log.mismatch
        for key, own in self._own_groups(rank).items():
            if own.destroyed or not own.issued:
                continue
            group = self._group(rank, key)
            if not group:
                continue
            behind = group.behind(own.issued - 1)
            # The last collective may be in the log, since the rank may wait on the future of a
            # call that it has made from Python.
            last = (key, own.issued - 1)
            calls = self._log.last_calls[rank]
            call = next((one for one in calls if (one.group, one.position) == last), None)
            if call and mismatch and mismatch.aspect == "op":
                # Seeing a clash takes gloo's Flight Recorder, which torch 2.10 lacks. A mismatch
                # in the trace shows the same thing.
                behind = behind or self._mismatched_peers(rank, call)
            waiting = OpenCall(rank, call, key, behind)
            stuck = waiting if behind else self._with_clash(waiting, group)
            if stuck and own.timeout is not None and own.timeout < self._seconds_left:
                return None
            found = found or stuck
        return found

    def _transfer(self, stuck: OpenCall, call: TracedCall, group: _Group) -> OpenCall | None:
        """Returns the wait in a send or a receive, or None if its other half may have been made."""
        rank = stuck.rank
        peer = call.peer
        if peer is None or (rank, call.serial) not in self._unpaired:
            return None
        others = (one for one in group.members if one != rank)
        peers = tuple(others) if peer == ANY_SOURCE else (peer,)
        if not peers:
            # In a group of one there is nobody to name, so the deadline has to tell.
            return None
        facing = (peer, call.group, "send" if call.op == "recv" else "recv")
        other = self._by_route.get((*facing, rank)) or self._by_route.get((*facing, ANY_SOURCE))
        proven = (
            call.op == "recv"
            and _has_data(call)
            and group.is_plain
            # A call from C++ may have been the send, and some backends ignore tags.
            and not (group.has_hidden_calls or other or call.group in self._log.any_source_groups)
        )
        return stuck._replace(waits_for=peers, proven=proven, other_tag=other)


def _has_data(call: TracedCall) -> bool:
    """Tells whether a call is a barrier or moves data. A backend may skip an empty call."""
    sizes = call.size if isinstance(call.size, tuple) else (call.size,)
    return call.op == "barrier" or all(sizes)
