"""Finds the calls that a test leaves behind: some ranks made them, and the others never did."""

import collections
from collections.abc import Collection, Iterator

from ..protocol.trace import ANY_SOURCE, GroupKey, GroupState
from .call_log import CallLog
from .findings import OpenCall, Unmatched


def find(log: CallLog, departed: Collection[int] = ()) -> Unmatched | None:
    """Returns the unmatched calls, or None. Call it when every rank has ended a phase."""
    groups: dict[GroupKey, dict[int, GroupState]] = {}
    for rank, own in log.group_states.items():
        for key, state in own.items():
            groups.setdefault(key, {})[rank] = state
    found: list[OpenCall] = []
    for key, states in groups.items():
        is_whole = set(departed).isdisjoint(next(iter(states.values())).members)
        if is_whole and not any(one.issued is None or one.gave_up for one in states.values()):
            found += _collectives(key, states, log)
            # If the ranks' counts of calls from C++ differ, one of those calls may have been a
            # transfer's other half.
            if len({state.hidden for state in states.values()}) == 1:
                found += _transfers(key, states, log)
    return Unmatched(found, log.history()) if found else None


def _collectives(key: GroupKey, states: dict[int, GroupState], log: CallLog) -> Iterator[OpenCall]:
    """Yields, for each rank that is ahead on a group, the first collective that a member lacks."""
    issued = {rank: state.issued or 0 for rank, state in states.items()}
    least = min(issued.values())
    absent = tuple(rank for rank in sorted(issued) if issued[rank] == least)
    for rank, state in sorted(states.items()):
        # Gloo counts transfers from C++ among the collectives, so a rank may be ahead only by
        # such transfers.
        is_real = (
            state.hidden == states[absent[0]].hidden
            or issued[rank] - state.hidden > least
            or state.oldest_unfinished is not None
        )
        if issued[rank] > least and is_real:
            yield OpenCall(rank, log.issuers(key, least).get(rank), key, absent)


def _transfers(key: GroupKey, states: dict[int, GroupState], log: CallLog) -> Iterator[OpenCall]:
    """Yields the sends and receives on a group that have no other half."""
    left = [one for one in log.transfers if one.call.group == key]
    counts = collections.Counter((one.route[1], one.call.op) for one in left)
    # Without tags, or with a receive from any rank, the backend may have paired the transfers
    # differently from the log. Then only unequal counts show that a transfer is unmatched.
    is_loose = not log.has_tags or key in log.any_source_groups
    for one in left:
        rank, call = one
        receiver = one.route[1]
        assert call.peer is not None
        absent = tuple(sorted(states.keys() - {rank})) if call.peer == ANY_SOURCE else (call.peer,)
        is_even = is_loose and counts[receiver, "send"] == counts[receiver, "recv"]
        # A rank that does not list the group may have used it without being traced.
        if absent and not is_even and all(peer in states for peer in absent):
            yield OpenCall(rank, call, key, absent)
