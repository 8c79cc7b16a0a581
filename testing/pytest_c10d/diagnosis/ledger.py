import collections
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ..protocol.trace import (
    ANY_SOURCE,
    POINT_TO_POINT,
    Call,
    GroupKey,
    GroupState,
    Line,
    Refusal,
    Tally,
)

RECENT_CALLS = 5
_MOST_UNPAIRED = 20_000
_MUST_AGREE = ("op", "root", "dtype", "size", "reduce_op")

Inbox = tuple[GroupKey, int, int | None]
"""A group, a receiving rank and a tag."""


@dataclass(frozen=True)
class Mismatch:
    """Calls that disagree: of one collective, of one `new_group`, or a send and its receive."""

    aspect: str
    """The field of `Call` on which they disagree."""
    calls: dict[int, Call]


@dataclass(frozen=True)
class Transfer:
    """One rank's send or receive."""

    rank: int
    call: Call

    @property
    def source(self) -> int | None:
        return self.rank if self.call.op == "send" else self.call.peer


class Ledger:
    """Pairs each rank's calls with its peers', in bounded memory, and notes the first mismatch."""

    def __init__(self, size: int) -> None:
        self.recent = [collections.deque[Call](maxlen=RECENT_CALLS) for _ in range(size)]
        self.mismatch: Mismatch | None = None
        self.transfers: dict[Inbox, collections.deque[Transfer]] = {}
        """Sends and receives that have not met their other half."""
        self.knows_all_transfers = True
        self.has_refusal = False
        self.has_tags = True
        """Whether the backend pairs transfers by their tags, as the ledger does."""
        self.oversized: dict[tuple[Line, Line], tuple[Transfer, Transfer]] = {}
        """For each pair of lines, the first send whose receive had a larger buffer."""
        self.forward_lines = [set[Line]() for _ in range(size)]
        """By rank, the lines at which DDP has broadcast its buffers."""
        self.any_source_groups: set[GroupKey] = set()
        self.tallies: dict[int, dict[GroupKey, GroupState]] = {}
        """By rank, its groups as they were when it last ended a phase."""
        self._transfer_count = 0
        self._collectives: collections.OrderedDict[tuple[GroupKey, int], dict[int, Call]]
        self._collectives = collections.OrderedDict()
        self._makings: dict[tuple[GroupKey, str], dict[int, Call]] = {}
        self._unclear_groups: set[GroupKey] = set()
        """On these, the backend may have paired transfers otherwise."""
        self._unsettled: dict[int, Call] = {}
        self._first_threads: dict[tuple[int, GroupKey | None], str] = {}
        self._shared_by_threads: set[GroupKey | None] = set()
        """The groups on which some rank has made collectives from two threads."""

    def add(self, rank: int, record: Call | Refusal | Tally) -> None:
        """A rank's latest call is held back, since the next record may say that it was refused."""
        held = self._unsettled.pop(rank, None)
        if isinstance(record, Refusal):
            self.has_refusal = True
            if held and held.serial != record.serial:
                self._enter(rank, held)
            return
        if held:
            self._enter(rank, held)
        if isinstance(record, Tally):
            self.tallies[rank] = record.groups
            return
        self._unsettled[rank] = record
        if not (record.making and record.dimension):
            # A mesh makes a group for each row of each dimension, which would crowd out the rest.
            self.recent[rank].append(record)
        if record.position is not None and record.group not in self._shared_by_threads:
            first = self._first_threads.setdefault((rank, record.group), record.thread)
            if first != record.thread:
                self._shared_by_threads.add(record.group)
        if record.purpose == "buffers":
            self.forward_lines[rank].add(record.line)

    def settle(self, but_for: Collection[int] = ()) -> None:
        """Leave out the ranks that may be in the middle of a call which will yet be refused."""
        for rank in sorted(self._unsettled.keys() - set(but_for), reverse=True):
            self._enter(rank, self._unsettled.pop(rank))

    def settle_taken(self, rank: int, serial: int) -> None:
        """The rank's call with this serial can no longer be refused."""
        if rank in self._unsettled and self._unsettled[rank].serial == serial:
            self._enter(rank, self._unsettled.pop(rank))

    def has_mismatch_between_threads(self) -> bool:
        """Whether one thread's call has met another's, on a group that a rank uses from both."""
        calls = list(self.mismatch.calls.values()) if self.mismatch else []
        is_shared = any(call.group in self._shared_by_threads for call in calls)
        return is_shared and len({call.thread for call in calls}) > 1

    def lose_track(self) -> None:
        """Some records were missed. Collectives carry their positions; transfers do not."""
        self.knows_all_transfers = False
        self.transfers.clear()

    def is_unpaired(self, rank: int, call: Call) -> bool:
        waiting = self.transfers.get(_inbox(rank, call), ())
        return any((one.rank, one.call.serial) == (rank, call.serial) for one in waiting)

    def issuers(self, call: Call) -> dict[int, Call] | None:
        """Who has made a collective that some member has not."""
        assert call.group is not None and call.position is not None
        return self._collectives.get((call.group, call.position))

    def open_calls(self) -> Iterator[tuple[int, Call]]:
        """Each rank's calls that some peer has not been seen to match."""
        for calls in self._collectives.values():
            yield from calls.items()
        for waiting in self.transfers.values():
            yield from ((one.rank, one.call) for one in waiting)

    def _enter(self, rank: int, call: Call) -> None:
        if call.making:
            self._enter_making(rank, call, call.making[:2])
        if call.group is None:
            return
        if call.position is not None:
            self._enter_collective(rank, call, (call.group, call.position))
        elif call.op in POINT_TO_POINT and self.knows_all_transfers:
            self._enter_transfer(Transfer(rank, call))

    def _enter_making(self, rank: int, call: Call, key: tuple[GroupKey, str]) -> None:
        calls = self._makings.setdefault(key, {})
        if self.mismatch is None and any(_other_members(call, it) for it in calls.values()):
            self.mismatch = Mismatch("making", calls)
        calls[rank] = call
        if len(calls) == len(key[0][0] or self.recent):
            del self._makings[key]
        elif len(self._makings) > _MOST_UNPAIRED:
            del self._makings[next(iter(self._makings))]

    def _enter_collective(self, rank: int, call: Call, key: tuple[GroupKey, int]) -> None:
        calls = self._collectives.setdefault(key, {})
        if self.mismatch is None:
            for other in calls.values():
                if aspect := _disagreement(call, other):
                    self.mismatch = Mismatch(aspect, calls)
                    break
        calls[rank] = call
        if len(calls) == call.group_size:
            del self._collectives[key]
        elif len(self._collectives) > _MOST_UNPAIRED:
            self._collectives.popitem(last=False)

    def _enter_transfer(self, new: Transfer) -> None:
        assert new.call.group is not None
        if new.call.peer is None or self._transfer_count > _MOST_UNPAIRED:
            self.lose_track()
            return
        if new.source == ANY_SOURCE:
            self.any_source_groups.add(new.call.group)
        is_open = new.source == ANY_SOURCE and new.call.group_size > 2
        if is_open or (new.call.tag and not self.has_tags):
            self._unclear_groups.add(new.call.group)
        inbox = _inbox(new.rank, new.call)
        waiting = self.transfers.setdefault(inbox, collections.deque())
        for old in waiting:
            sources = (old.source, new.source)
            if old.call.op != new.call.op and (ANY_SOURCE in sources or old.source == new.source):
                waiting.remove(old)
                self._transfer_count -= 1
                self._compare(*((old, new) if old.call.op == "send" else (new, old)))
                break
        else:
            waiting.append(new)
            self._transfer_count += 1
        if not waiting:
            del self.transfers[inbox]

    def _compare(self, send: Transfer, receive: Transfer) -> None:
        sent, room = send.call.size, receive.call.size
        is_sure = (
            send.call.group not in self._unclear_groups
            and send.call.hidden == receive.call.hidden
            and send.rank != receive.rank
        )
        if not (is_sure and isinstance(sent, int) and isinstance(room, int)):
            return
        is_other_dtype = sent > 0 and send.call.dtype != receive.call.dtype
        if is_other_dtype or room < sent:
            calls = {send.rank: send.call, receive.rank: receive.call}
            self.mismatch = self.mismatch or Mismatch("dtype" if is_other_dtype else "size", calls)
        elif room > sent:
            self.oversized.setdefault((send.call.line, receive.call.line), (send, receive))


def _other_members(one: Call, other: Call) -> bool:
    assert one.making and other.making
    ours, theirs = one.making[2], other.making[2]
    # Groups of one never look for a peer, so sharing a name does them no harm.
    return ours != theirs and max(len(ours), len(theirs)) > 1


def _inbox(rank: int, call: Call) -> Inbox:
    assert call.group is not None
    return call.group, call.peer if call.op == "send" and call.peer is not None else rank, call.tag


def _disagreement(one: Call, other: Call) -> str | None:
    if one.hidden != other.hidden:
        # Some backends count C++ transfers among collectives, so the positions may be skewed.
        return None
    if one.op != other.op:
        one, other = _uncoalesced(one), _uncoalesced(other)
    for aspect in _MUST_AGREE:
        ours, theirs = getattr(one, aspect), getattr(other, aspect)
        if ours != theirs and ours is not None and theirs is not None:
            return aspect
    return "exchange" if uneven_exchange(one, other) or uneven_exchange(other, one) else None


def _uncoalesced(call: Call) -> Call:
    """Functional collectives coalesce even one tensor, and backends pair that with a plain call."""
    if call.op.endswith("_coalesced") and isinstance(call.size, tuple) and len(call.size) == 1:
        return call._replace(op=call.op.removesuffix("_coalesced"), size=call.size[0])
    return call


def uneven_exchange(sender: Call, receiver: Call) -> tuple[int, int] | None:
    """What one sends the other in an all-to-all and what that expects, if they differ."""
    if not (sender.exchange and receiver.exchange):
        return None
    (source, sent, _), (target, _, expected) = sender.exchange, receiver.exchange
    if target >= len(sent) or source >= len(expected) or sent[target] == expected[source]:
        return None
    return sent[target], expected[source]
