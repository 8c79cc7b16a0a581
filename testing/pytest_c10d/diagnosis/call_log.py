"""Matches the ranks' calls with each other as their records arrive, and finds mismatches."""

import collections
from collections.abc import Collection, Iterator

from ..protocol import trace
from ..protocol.trace import ANY_SOURCE, POINT_TO_POINT, GroupKey, GroupState, Line, TracedCall
from .findings import History, Mismatch
from .pairing import Pairing, Transfer

_LAST_CALLS = 5
_MOST_OPEN = 20_000
_MUST_AGREE = ("op", "root", "dtype", "size", "reduce_op", "module")

_Meeting = tuple[dict[int, TracedCall], dict[object, TracedCall]]
"""The calls that should match each other, by rank, and an example of each kind among them."""


class CallLog:
    """Matches each rank's calls with its peers' in bounded memory, and keeps the first mismatch."""

    def __init__(self, size: int, *, has_tags: bool = True) -> None:
        """Makes an empty log.

        `has_tags` says whether the backend pairs transfers by tag, as the log does.
        """
        self.has_tags = has_tags
        self.last_calls = [collections.deque[TracedCall](maxlen=_LAST_CALLS) for _ in range(size)]
        self.mismatch: Mismatch | None = None
        self.transfers = Pairing()
        self.has_refusal = False
        self.oversized: dict[tuple[Line, Line], tuple[Transfer, Transfer]] = {}
        """For each pair of lines, the first send and receive where the receive's buffer was larger.
        """
        self.any_source_groups: set[GroupKey] = set()
        self.group_states: dict[int, dict[GroupKey, GroupState]] = {}
        """Each rank's groups, as they were when the rank last ended a phase."""
        self.unchecked: dict[trace.Unchecked, None] = {}
        self._knows_all_transfers = True
        self._left_out: dict[GroupKey | None, list[range]] = {}
        """For each group, the positions of the collectives for which the log had no room."""
        self._forward_lines = [frozenset[Line]()] * size
        self._collectives: dict[object, _Meeting] = {}
        self._makings: dict[object, _Meeting] = {}
        self._unclear_groups: set[GroupKey] = set()
        """The groups on which the backend may have paired transfers differently from the log."""
        self._unsettled: dict[int, TracedCall] = {}
        """Each rank's latest call, which is held back because the backend may yet refuse it."""
        self._first_threads: dict[tuple[int, GroupKey | None], str] = {}
        self._shared_by_threads: set[GroupKey | None] = set()
        """The groups on which some rank has made collectives from two threads."""

    def add(self, rank: int, record: trace.Record) -> None:
        """Takes in a rank's next record.

        A rank's latest call is held back, since the next record may say that it was refused.
        """
        if isinstance(record, trace.Unchecked):
            self.unchecked[record] = None
        if not isinstance(record, (TracedCall, trace.Refusal, trace.GroupStates)):
            return
        held = self._unsettled.pop(rank, None)
        if held and not (isinstance(record, trace.Refusal) and record.serial == held.serial):
            self._enter(rank, held)
        if isinstance(record, trace.Refusal):
            self.has_refusal = True
        elif isinstance(record, trace.GroupStates):
            self.group_states[rank] = record.groups
        else:
            self._unsettled[rank] = record
            # A mesh makes a group for each row of each dimension, which would crowd out the rest.
            if not (record.making and record.dimension):
                self.last_calls[rank].append(record)
            if record.position is not None:
                first = self._first_threads.setdefault((rank, record.group), record.thread)
                if first != record.thread:
                    self._shared_by_threads.add(record.group)
            if record.purpose == "buffers":
                self._forward_lines[rank] |= {record.line}

    def settle(self, but_for: Collection[int] = ()) -> None:
        """Matches the calls that were held back, except those of the ranks in `but_for`.

        Name there the ranks that may be in the middle of a call which will yet be refused.
        """
        for rank in sorted(self._unsettled.keys() - set(but_for), reverse=True):
            self._enter(rank, self._unsettled.pop(rank))

    def settle_taken(self, rank: int, serial: int) -> None:
        """Matches a rank's held-back call if it has this serial, which the backend has accepted."""
        if rank in self._unsettled and self._unsettled[rank].serial == serial:
            self._enter(rank, self._unsettled.pop(rank))

    def history(self) -> History:
        """Returns a copy of each rank's last calls, for a report."""
        return History(list(map(tuple, self.last_calls)), tuple(self._forward_lines))

    def found_mismatch(self) -> Mismatch | None:
        """Returns a copy of the first mismatch with all that a report needs, or None."""
        if self.mismatch is None:
            return None
        calls = dict(self.mismatch.calls)
        is_shared = any(call.group in self._shared_by_threads for call in calls.values())
        is_between_threads = is_shared and len({call.thread for call in calls.values()}) > 1
        return Mismatch(self.mismatch.aspect, calls, is_between_threads, self.history())

    def has_spoilt_a_group(self) -> bool:
        """Tells whether a wait may have raised on a group that still exists."""
        states = (state for own in self.group_states.values() for state in own.values())
        return any(state.gave_up and not state.destroyed for state in states)

    def lose_track(self, unchecked: str) -> None:
        """Stops pairing transfers, and notes that what `unchecked` names has not been checked.

        Call it when records were missed. Collectives can still be matched, since they carry their
        positions, which transfers do not.
        """
        self.unchecked[trace.Unchecked(unchecked)] = None
        self._knows_all_transfers = False
        self.transfers = Pairing()

    def issuers(self, group: GroupKey | None, position: int | None) -> dict[int, TracedCall]:
        """Returns the calls of a collective by rank. It is empty once every member has made it."""
        return self._collectives.get((group, position), ({}, {}))[0]

    def open_calls(self) -> Iterator[tuple[int, TracedCall]]:
        """Yields each call that some peer has not been seen to match, with its rank."""
        for calls, _ in self._collectives.values():
            yield from calls.items()
        yield from self.transfers

    def _enter(self, rank: int, call: TracedCall) -> None:
        """Matches a call that can no longer be refused with the peers' calls."""
        if call.making:
            parent, name, members = call.making
            size = len(parent[0] or self.last_calls)
            kind: object = members if len(members) > 1 else ()
            self._meet(self._makings, (parent, name), rank, call, kind, size)
        elif call.position is not None and self._has_room_for(call.group, call.position):
            kind = (
                call.hidden,
                call.op,
                call.root,
                call.dtype,
                call.size,
                call.reduce_op,
                call.module,
            )
            # Each rank's split sizes have to be compared with every other's.
            kind = (kind, rank) if call.exchange else kind
            key = (call.group, call.position)
            self._meet(self._collectives, key, rank, call, kind, call.group_size)
        elif call.group and call.op in POINT_TO_POINT and self._knows_all_transfers:
            self._enter_transfer(Transfer(rank, call), call.group)

    def _meet(
        self,
        meetings: dict[object, _Meeting],
        key: object,
        rank: int,
        call: TracedCall,
        kind: object,
        size: int,
    ) -> None:
        """Adds a call to its meeting, notes any mismatch, and drops the meeting once it is full.

        The call is compared with only one call of each other kind, so the cost is linear in the
        number of ranks.
        """
        calls, kinds = meetings.setdefault(key, ({}, {}))
        calls[rank] = call
        if self.mismatch is None and kind not in kinds:
            aspects = (_disagreement(call, other) for other in kinds.values())
            if aspect := next(filter(None, aspects), None):
                self.mismatch = Mismatch(aspect, calls)
            kinds[kind] = call
        if len(calls) == size:
            del meetings[key]

    def _has_room_for(self, group: GroupKey | None, position: int) -> bool:
        """Tells whether the log can hold a collective, and notes it as unchecked if not.

        The oldest collectives are kept, since the first calls that differ explain the later ones.
        """
        if (group, position) in self._collectives:
            return True
        spans = self._left_out.get(group, [])
        if any(position in span for span in spans):
            return False
        if len(self._collectives) < _MOST_OPEN:
            return True
        start = spans.pop().start if spans and spans[-1].stop == position else position
        self._left_out[group] = [*spans, range(start, position + 1)]
        what = f"the collectives that a rank made while it was {_MOST_OPEN:,} ahead of a peer"
        self.unchecked[trace.Unchecked(what)] = None
        return False

    def _enter_transfer(self, new: Transfer, group: GroupKey) -> None:
        call = new.call
        if call.peer is None or self.transfers.open_count > _MOST_OPEN:
            cause = "one had no known peer" if call.peer is None else f"{_MOST_OPEN:,} were open"
            self.lose_track(f"sends and receives, once {cause}")
            return
        if call.peer == ANY_SOURCE:
            self.any_source_groups.add(group)
        if (call.peer == ANY_SOURCE and call.group_size > 2) or (call.tag and not self.has_tags):
            self._unclear_groups.add(group)
        pair = self.transfers.add(new, (group, call.tag))
        if pair and group not in self._unclear_groups:
            self._compare(*pair)

    def _compare(self, send: Transfer, receive: Transfer) -> None:
        sent = send.call.size
        room = receive.call.size
        is_sure = send.call.hidden == receive.call.hidden and send.rank != receive.rank
        if not (is_sure and isinstance(sent, int) and isinstance(room, int)):
            return
        is_other_dtype = sent > 0 and send.call.dtype != receive.call.dtype
        if is_other_dtype or room < sent:
            aspect = "dtype" if is_other_dtype else "size"
            self.mismatch = self.mismatch or Mismatch(aspect, dict([send, receive]))
        elif room > sent:
            self.oversized.setdefault((send.call.line, receive.call.line), (send, receive))


def _disagreement(one: TracedCall, other: TracedCall) -> str | None:
    """Returns the name of the first field on which two calls disagree, or None if they match."""
    if one.making and other.making:
        # A group of one rank never looks for a peer, so two such groups may share a name.
        return "making" if max(len(one.making[2]), len(other.making[2])) > 1 else None
    if one.hidden != other.hidden:
        # Some backends count C++ transfers among collectives, so the positions may be skewed.
        return None
    if one.op != other.op:
        one = _uncoalesced(one)
        other = _uncoalesced(other)
    for aspect in _MUST_AGREE:
        ours = getattr(one, aspect)
        theirs = getattr(other, aspect)
        if ours != theirs and ours is not None and theirs is not None:
            return aspect
    return "exchange" if uneven_exchange(one, other) or uneven_exchange(other, one) else None


def _uncoalesced(call: TracedCall) -> TracedCall:
    """Returns the plain form of a coalesced call of one tensor, and any other call as it is.

    Functional collectives coalesce even one tensor, and backends pair that with a plain call.
    """
    if call.op.endswith("_coalesced") and isinstance(call.size, tuple) and len(call.size) == 1:
        return call._replace(op=call.op.removesuffix("_coalesced"), size=call.size[0])
    return call


def uneven_exchange(sender: TracedCall, receiver: TracedCall) -> tuple[int, int] | None:
    """Returns how many elements an all-to-all's sender sends, and how many its receiver expects.

    Returns None if the two numbers are equal, or are not known.
    """
    if not (sender.exchange and receiver.exchange):
        return None
    source, sent, _ = sender.exchange
    target, _, expected = receiver.exchange
    if target >= len(sent) or source >= len(expected) or sent[target] == expected[source]:
        return None
    return sent[target], expected[source]
