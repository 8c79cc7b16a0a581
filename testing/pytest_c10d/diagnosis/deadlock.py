"""Whether the ranks are deadlocked: a pure function of their calls and their statuses."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..protocol.trace import ANY_SOURCE, NEW_GROUP, Call, GroupKey, GroupState, Status
from .ledger import Ledger

# No backend can finish these without hearing from every member.
_NEED_EVERYONE = ("all_reduce", "all_gather", "all_gather_single", "barrier")
_NEED_THE_ROOT = ("broadcast", "scatter")
_ROOT_NEEDS_EVERYONE = ("reduce", "gather")
_NO = GroupState((), None)


@dataclass(frozen=True)
class Stuck:
    """One rank's wait that cannot end."""

    rank: int
    call: Call | None
    """None for a collective issued from C++."""
    group: GroupKey
    waits_for: tuple[int, ...]
    proven: bool = False
    """No backend could finish the call. Otherwise one that buffers might still be at it."""
    clash: tuple[str, str] | None = None
    """Its operation and its peers', where the backend shows different ones in the same place."""


def find(ledger: Ledger, statuses: Sequence[Status], seconds_left: float) -> list[Stuck]:
    """Every unfinished rank's wait if none of them can end before the deadline, else nothing."""
    if any(status.state == "running" for status in statuses):
        return []
    # Whoever waits for such a call, through a future or behind it, gets an error in time.
    if any(call.timeout and call.timeout < seconds_left for _, call in ledger.open_calls()):
        return []
    found = []
    for rank, status in enumerate(statuses):
        if status.state == "finished":
            continue
        if status.gives_up_in is not None and status.gives_up_in < seconds_left:
            return []
        if status.call is None:
            stuck = _inside_torch(rank, ledger, statuses, seconds_left)
        elif status.call.group is None:
            stuck = None
        elif status.call.op == NEW_GROUP:
            stuck = _making_group(rank, status.call, statuses)
        elif status.call.position is None:
            stuck = _transfer(rank, status.call, ledger, statuses)
        else:
            stuck = _collective(rank, status.call, ledger, statuses)
        if stuck is None or (status.is_issuing and not _cannot_return(stuck, status)):
            return []
        found.append(stuck)
    return found


def _cannot_return(stuck: Stuck, status: Status) -> bool:
    """From a call that is still being issued, and may need no peer once it has connected."""
    is_collective = stuck.call is not None and stuck.call.position is not None
    return is_collective and status.is_blocking and stuck.proven


def _states(rank: int, key: GroupKey, statuses: Sequence[Status]) -> dict[int, GroupState | None]:
    """Each member's account of a group, or None if it has not made it. Empty if any is in doubt."""
    own = (statuses[rank].groups or {}).get(key)
    states = {member: (statuses[member].groups or {}).get(key) for member in (own or _NO).members}
    for member, state in states.items():
        if state.issued is None if state else not statuses[member].lists_all_groups:
            return {}
    return states


def _behind(states: dict[int, GroupState | None], position: int) -> tuple[int, ...]:
    return tuple(m for m, state in states.items() if ((state or _NO).issued or 0) <= position)


def _is_plain(states: dict[int, GroupState | None]) -> bool:
    """Whether the counts can be taken at their word, and no error is on its way."""
    present = [state for state in states.values() if state]
    return len({state.hidden for state in present}) == 1 and not any(s.destroyed for s in present)


def _making_group(rank: int, call: Call, statuses: Sequence[Status]) -> Stuck | None:
    assert call.group is not None
    absent = tuple(m for m, state in _states(rank, call.group, statuses).items() if state is None)
    return Stuck(rank, call, call.group, absent) if absent else None


def _collective(rank: int, call: Call, ledger: Ledger, statuses: Sequence[Status]) -> Stuck | None:
    assert call.group is not None and call.position is not None
    states = _states(rank, call.group, statuses)
    if not states:
        return None
    if odd := _mismatched_peers(rank, call, ledger):
        assert ledger.mismatch is not None
        return Stuck(rank, call, call.group, odd, ledger.mismatch.aspect in ("op", "root"))
    if behind := _behind(states, call.position):
        depends = (
            call.op in _NEED_EVERYONE
            or (call.op in _NEED_THE_ROOT and call.root in behind)
            or (call.op in _ROOT_NEEDS_EVERYONE and call.root == rank)
        )
        return Stuck(
            rank, call, call.group, behind, depends and _has_data(call) and _is_plain(states)
        )
    return _clash(rank, call, call.group, states)


def _has_data(call: Call) -> bool:
    return call.op == "barrier" or bool(
        all(call.size) if isinstance(call.size, tuple) else call.size
    )


def _mismatched_peers(rank: int, call: Call, ledger: Ledger) -> tuple[int, ...]:
    """A mismatch spoils the group, so it also explains a wait in a later call there."""
    if ledger.mismatch is None:
        return ()
    calls, aspect = ledger.mismatch.calls, ledger.mismatch.aspect
    own = calls.get(rank)
    if own is None or own.position is None or own.group != call.group:
        return ()
    if own.position > (call.position or 0):
        return ()
    return tuple(sorted(r for r, c in calls.items() if getattr(c, aspect) != getattr(own, aspect)))


def _clash(
    rank: int, call: Call | None, key: GroupKey, states: dict[int, GroupState | None]
) -> Stuck | None:
    oldest = {member: (state or _NO).oldest_unfinished for member, state in states.items()}
    if (own := oldest[rank]) is None:
        return None
    others = {m: it[1] for m, it in oldest.items() if it and it[0] == own[0] and it[1] != own[1]}
    if not others:
        return None
    return Stuck(rank, call, key, tuple(others), clash=(own[1], next(iter(others.values()))))


def _inside_torch(
    rank: int, ledger: Ledger, statuses: Sequence[Status], seconds_left: float
) -> Stuck | None:
    found = None
    for key, own in (statuses[rank].groups or {}).items():
        states = _states(rank, key, statuses)
        if not states or own.destroyed or not own.issued:
            continue
        behind = _behind(states, own.issued - 1)
        # It is one of Python's if the rank waits on that call's future.
        last = (key, own.issued - 1)
        call = next((c for c in ledger.recent[rank] if (c.group, c.position) == last), None)
        if call and ledger.mismatch and ledger.mismatch.aspect == "op":
            # The trace shows what `_clash` needs gloo's Flight Recorder for, which 2.10 lacks.
            behind = behind or _mismatched_peers(rank, call, ledger)
        stuck = Stuck(rank, call, key, behind) if behind else _clash(rank, call, key, states)
        if stuck and own.timeout is not None and own.timeout < seconds_left:
            return None
        found = found or stuck
    return found


def _transfer(rank: int, call: Call, ledger: Ledger, statuses: Sequence[Status]) -> Stuck | None:
    assert call.group is not None
    states = _states(rank, call.group, statuses)
    if not states or call.peer is None or not ledger.is_unpaired(rank, call):
        return None
    peers = tuple(m for m in states if m != rank) if call.peer == ANY_SOURCE else (call.peer,)
    proven = (
        call.op == "recv"
        and _has_data(call)
        and _is_plain(states)
        # A call from C++ may have been the send, and some backends ignore tags.
        and not any(state and state.hidden for state in states.values())
        and call.group not in ledger.any_source_groups
        and other_tag(rank, call, ledger) is None
    )
    return Stuck(rank, call, call.group, peers, proven)


def other_tag(rank: int, call: Call, ledger: Ledger) -> Call | None:
    """The peer's unpaired call that would be this one's other half, but for its tag."""
    for waiting in ledger.transfers.values():
        for other in waiting:
            facing = other.rank == call.peer and other.call.peer in (rank, ANY_SOURCE)
            if facing and other.call.group == call.group and other.call.op != call.op:
                return other.call
    return None
