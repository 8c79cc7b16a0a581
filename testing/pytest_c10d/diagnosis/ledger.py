import collections
from collections.abc import Iterator
from dataclasses import dataclass

from ..protocol.trace import ANY_SOURCE, POINT_TO_POINT, Call, GroupKey, GroupState, Refusal, Tally

RECENT_CALLS = 5
_MOST_UNPAIRED = 20_000
_MUST_AGREE = ("op", "root", "dtype", "size", "reduce_op")

Inbox = tuple[GroupKey, int, int | None]
"""A group, a receiving rank and a tag."""


@dataclass(frozen=True)
class Mismatch:
    """Ranks' calls of one collective that disagree."""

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
        self.any_source_groups: set[GroupKey] = set()
        self.tallies: dict[int, dict[GroupKey, GroupState]] = {}
        """By rank, its groups as they were when it last ended a phase."""
        self._transfer_count = 0
        self._collectives: collections.OrderedDict[tuple[GroupKey, int], dict[int, Call]]
        self._collectives = collections.OrderedDict()
        self._unsettled: dict[int, Call] = {}

    def add(self, rank: int, record: Call | Refusal | Tally) -> None:
        """A rank's latest call is held back, since the next record may say that it was refused."""
        held = self._unsettled.pop(rank, None)
        if isinstance(record, Refusal):
            if held and held.serial != record.serial:
                self._enter(rank, held)
            return
        if held:
            self._enter(rank, held)
        if isinstance(record, Tally):
            self.tallies[rank] = record.groups
            return
        self._unsettled[rank] = record
        self.recent[rank].append(record)

    def settle(self) -> None:
        """Call it when no rank is in the middle of issuing a call that may yet be refused."""
        while self._unsettled:
            self._enter(*self._unsettled.popitem())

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
        if call.group is None:
            return
        if call.position is not None:
            self._enter_collective(rank, call, (call.group, call.position))
        elif call.op in POINT_TO_POINT and self.knows_all_transfers:
            self._enter_transfer(Transfer(rank, call))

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
        inbox = _inbox(new.rank, new.call)
        waiting = self.transfers.setdefault(inbox, collections.deque())
        for old in waiting:
            sources = (old.source, new.source)
            if old.call.op != new.call.op and (ANY_SOURCE in sources or old.source == new.source):
                waiting.remove(old)
                self._transfer_count -= 1
                break
        else:
            waiting.append(new)
            self._transfer_count += 1
        if not waiting:
            del self.transfers[inbox]


def _inbox(rank: int, call: Call) -> Inbox:
    assert call.group is not None
    return call.group, call.peer if call.op == "send" and call.peer is not None else rank, call.tag


def _disagreement(one: Call, other: Call) -> str | None:
    if one.hidden != other.hidden:
        # Some backends count C++ transfers among collectives, so the positions may be skewed.
        return None
    for aspect in _MUST_AGREE:
        ours, theirs = getattr(one, aspect), getattr(other, aspect)
        if ours != theirs and ours is not None and theirs is not None:
            return aspect
    return "exchange" if uneven_exchange(one, other) or uneven_exchange(other, one) else None


def uneven_exchange(sender: Call, receiver: Call) -> tuple[int, int] | None:
    """What one sends the other in an all-to-all and what that expects, if they differ."""
    if not (sender.exchange and receiver.exchange):
        return None
    (source, sent, _), (target, _, expected) = sender.exchange, receiver.exchange
    if target >= len(sent) or source >= len(expected) or sent[target] == expected[source]:
        return None
    return sent[target], expected[source]
