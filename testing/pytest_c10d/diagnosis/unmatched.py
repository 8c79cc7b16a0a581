"""The calls that a test leaves behind: some ranks made them, and the others never did."""

import collections
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ..protocol.trace import ANY_SOURCE, Call, GroupKey, GroupState
from .ledger import Ledger, Transfer


@dataclass(frozen=True)
class Unmatched:
    """One rank's call that its peers never matched."""

    rank: int
    call: Call | None
    """None for a collective issued from C++."""
    group: GroupKey
    absent: tuple[int, ...]
    """The ranks that did not match it."""


def find(ledger: Ledger, departed: Collection[int] = ()) -> list[Unmatched]:
    """Call it when every rank has ended a phase."""
    groups: dict[GroupKey, dict[int, GroupState]] = {}
    for rank, tally in ledger.tallies.items():
        for key, state in tally.items():
            groups.setdefault(key, {})[rank] = state
    found: list[Unmatched] = []
    for key, states in groups.items():
        is_whole = not any(rank in departed for one in states.values() for rank in one.members)
        if is_whole and not any(one.issued is None or one.gave_up for one in states.values()):
            found += _collectives(key, states, ledger)
            # Otherwise a transfer's other half may have come from C++.
            if len({state.hidden for state in states.values()}) == 1:
                found += _transfers(key, states, ledger)
    return found


def _collectives(
    key: GroupKey, states: dict[int, GroupState], ledger: Ledger
) -> Iterator[Unmatched]:
    issued = {rank: state.issued or 0 for rank, state in states.items()}
    least = min(issued.values())
    absent = tuple(rank for rank in sorted(issued) if issued[rank] == least)
    for rank, state in sorted(states.items()):
        # Gloo counts transfers from C++ among the collectives, so a lead may be only those.
        is_real = (
            state.hidden == states[absent[0]].hidden
            or issued[rank] - state.hidden > least
            or state.oldest_unfinished is not None
        )
        if issued[rank] > least and is_real:
            own = (call for issuer, call in ledger.open_calls() if issuer == rank)
            call = next((c for c in own if (c.group, c.position) == (key, least)), None)
            yield Unmatched(rank, call, key, absent)


def _transfers(key: GroupKey, states: dict[int, GroupState], ledger: Ledger) -> Iterator[Unmatched]:
    by_receiver: dict[int, list[Transfer]] = {}
    for (group, receiver, _), waiting in ledger.transfers.items():
        if group == key:
            by_receiver.setdefault(receiver, []).extend(waiting)
    # The backend may then have paired them otherwise than the ledger, and only the counts tell.
    is_loose = not ledger.has_tags or key in ledger.any_source_groups
    for left in by_receiver.values():
        counts = collections.Counter(one.call.op for one in left)
        for one in left if not is_loose or counts["send"] != counts["recv"] else ():
            assert one.call.peer is not None
            others = tuple(rank for rank in sorted(states) if rank != one.rank)
            absent = others if one.call.peer == ANY_SOURCE else (one.call.peer,)
            # A rank with no account of the group may have used it untraced.
            if absent and all(rank in states for rank in absent):
                yield Unmatched(one.rank, one.call, key, absent)
