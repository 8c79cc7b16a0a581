"""Whether the ranks are deadlocked: a pure function of their calls and their statuses."""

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
    """Every unfinished rank's wait if none of them can end before the deadline, else nothing."""
    if any(status.state == "running" for status in statuses):
        return []
    # Whoever waits for such a call, through a future or behind it, gets an error in time.
    if any(call.timeout and call.timeout < seconds_left for _, call in log.open_calls()):
        return []
    search, found = _Search(log, statuses, seconds_left), []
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
    """From a call that is still being issued, and may need no peer once it has connected."""
    is_collective = stuck.call is not None and stuck.call.position is not None
    return is_collective and status.is_blocking and stuck.proven


class _Group:
    """All members' accounts of one group. Its answers are cached, so each rank's costs little."""

    def __init__(self, states: dict[int, GroupState | None]) -> None:
        self.members = tuple(states)
        self.never_made_by = tuple(rank for rank, state in states.items() if state is None)
        self._states = made = {rank: state for rank, state in states.items() if state}
        hidden = {state.hidden for state in made.values()}
        self.is_plain = len(hidden) == 1 and not any(state.destroyed for state in made.values())
        """The counts can be taken at their word, and no error is on its way."""
        self.has_hidden_calls = any(hidden)
        self.behind, self.clash = functools.cache(self._behind), functools.cache(self._clash)

    def _behind(self, position: int) -> tuple[int, ...]:
        states = self._states
        return tuple(r for r in self.members if r not in states or states[r].issued <= position)  # type: ignore[operator]

    def _clash(self, position: int, op: str) -> tuple[tuple[int, ...], str]:
        """The members whose backend shows another operation at this position, and the first's."""
        oldest = ((rank, state.oldest_unfinished) for rank, state in self._states.items())
        others = {rank: it[1] for rank, it in oldest if it and it[0] == position and it[1] != op}
        return tuple(others), next(iter(others.values()), "")


class _Search:
    """Tells for one rank at a time whom it waits for."""

    def __init__(self, log: CallLog, statuses: Sequence[Status], seconds_left: float) -> None:
        self._log, self._statuses, self._seconds_left = log, statuses, seconds_left
        self._groups: dict[GroupKey, _Group | None] = {}
        self._disagreeing = functools.cache(self._find_disagreeing)
        self._unpaired = {(rank, call.serial) for rank, call in log.transfers}
        self._by_route = {(n, it.group, it.op, it.peer): it for n, it in [*log.transfers][::-1]}

    def wait_of(self, rank: int, call: TracedCall | None) -> OpenCall | None:
        """None if the wait may end."""
        if call is None:
            return self._inside_torch(rank)
        if call.group is None or not (group := self._group(rank, call.group)):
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
        """None if this rank has no account of it, or if any member's account is in doubt."""
        if (own := self._own_groups(rank).get(key)) and key not in self._groups:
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
        """A mismatch spoils the group, so it also explains a wait in a later call there."""
        mismatch = self._log.mismatch
        own = mismatch.calls.get(rank) if mismatch else None
        if not (mismatch and own and own.group == call.group and own.position is not None):
            return ()
        is_earlier = own.position <= (call.position or 0)
        return self._disagreeing(getattr(own, mismatch.aspect)) if is_earlier else ()

    def _find_disagreeing(self, value: object) -> tuple[int, ...]:
        assert self._log.mismatch is not None
        aspect, calls = self._log.mismatch[:2]
        return tuple(sorted(rank for rank, it in calls.items() if getattr(it, aspect) != value))

    def _with_clash(self, stuck: OpenCall, group: _Group) -> OpenCall | None:
        if (own := self._own_groups(stuck.rank)[stuck.group].oldest_unfinished) is None:
            return None
        others, theirs = group.clash(*own)
        return stuck._replace(waits_for=others, clash=(own[1], theirs)) if others else None

    def _inside_torch(self, rank: int) -> OpenCall | None:
        found, mismatch = None, self._log.mismatch
        for key, own in self._own_groups(rank).items():
            if own.destroyed or not own.issued or not (group := self._group(rank, key)):
                continue
            behind = group.behind(own.issued - 1)
            # The last collective is one of Python's if the rank waits on that call's future.
            last, calls = (key, own.issued - 1), self._log.last_calls[rank]
            call = next((one for one in calls if (one.group, one.position) == last), None)
            if call and mismatch and mismatch.aspect == "op":
                # The trace shows what a clash needs gloo's Flight Recorder for, which 2.10 lacks.
                behind = behind or self._mismatched_peers(rank, call)
            waiting = OpenCall(rank, call, key, behind)
            stuck = waiting if behind else self._with_clash(waiting, group)
            if stuck and own.timeout is not None and own.timeout < self._seconds_left:
                return None
            found = found or stuck
        return found

    def _transfer(self, stuck: OpenCall, call: TracedCall, group: _Group) -> OpenCall | None:
        rank, peer = stuck.rank, call.peer
        if peer is None or (rank, call.serial) not in self._unpaired:
            return None
        others = (one for one in group.members if one != rank)
        peers = tuple(others) if peer == ANY_SOURCE else (peer,)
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
    sizes = call.size if isinstance(call.size, tuple) else (call.size,)
    return call.op == "barrier" or all(sizes)
