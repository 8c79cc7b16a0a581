"""A model of NCCL's queues, with lazy or with eager communicators.

Every step of a call needs certain other steps first, so the ranks hang exactly if those needs form
a circle. docs/nccl-rules.md states the model in words.
"""

import collections
import enum
import graphlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ...protocol.rules import Communicator, Event, Issued, Model
from ...protocol.trace import POINT_TO_POINT, Call


class Luck(enum.IntEnum):
    """How much the hardware forgives."""

    WORST = 0
    """A rank runs one call at a time."""
    SIDE_BY_SIDE = 1
    """Calls on different communicators overlap."""
    BUFFERED = 2
    """Also, whoever only sends need not wait for the receiver."""


@dataclass(eq=False)
class Entry:
    """One place in a rank's queue: a call, or a whole batch."""

    rank: int
    communicator: Communicator
    is_batch: bool
    model: Model
    calls: list[Call] = field(default_factory=list)
    after: list["Entry"] = field(default_factory=list)
    """The entries that the rank has waited for since it issued the one before."""

    @property
    def is_plain_transfer(self) -> bool:
        return self.calls[0].op in POINT_TO_POINT and not self.is_batch

    @property
    def holds_the_host(self) -> bool:
        """Otherwise even a blocking call only orders the stream, and Python runs on."""
        call = self.calls[0]
        return call.op == "barrier" or ("object" in call.name and call.op != "send")


Half = tuple[Entry, Call]
Step = tuple[str, object]


def entries_of(rank: int, events: Iterable[Event], model: Model) -> list[Entry]:
    entries: dict[int, Entry] = {}
    waited: list[Entry] = []
    for event in events:
        if not isinstance(event, Issued):
            waited += [entries[event.entry]] if event.entry in entries else []
            continue
        if event.entry not in entries:
            communicator, is_batch = event.communicator(rank, model), event.batch is not None
            entries[event.entry] = Entry(rank, communicator, is_batch, model, after=waited)
            waited = []
        entries[event.entry].calls.append(event.call)
    return list(entries.values())


def pairs(entries: Iterable[Entry], *, by_tag: bool) -> Iterator[tuple[Half, Half]]:
    """Each send with its receive: as the tags say, or else as NCCL pairs them."""
    halves: dict[object, tuple[list[Half], list[Half]]] = collections.defaultdict(lambda: ([], []))
    for entry in entries:
        for call in entry.calls:
            if call.op in POINT_TO_POINT:
                route = (entry.rank, call.peer) if call.op == "send" else (call.peer, entry.rank)
                channel = (call.group, call.tag) if by_tag else entry.communicator
                halves[channel, route][call.op == "recv"].append((entry, call))
    for sends, receives in halves.values():
        yield from zip(sends, receives, strict=False)


def stall(entries: Sequence[Entry], luck: Luck) -> list[tuple[Entry, Entry]]:
    """A circle, as entries that wait for a peer, each with the one of its rank that it holds up.

    `entries` are rank by rank, each rank's in order. Empty if all of them finish.
    """
    graph: graphlib.TopologicalSorter[Step] = graphlib.TopologicalSorter()
    for step, needed in itertools.chain(
        _within_ranks(entries, luck), _between_ranks(entries, luck)
    ):
        graph.add(step, needed)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return _hold_ups(error.args[1][1:])
    return []


def _within_ranks(entries: Sequence[Entry], luck: Luck) -> Iterator[tuple[Step, Step]]:
    for _, own in itertools.groupby(entries, lambda entry: entry.rank):
        previous: Entry | None = None
        last_on: dict[Communicator, Entry] = {}
        for entry in own:
            yield ("issued", entry), ("reached", entry)
            yield ("started", entry), ("issued", entry)
            yield ("started", entry), ("stream", entry)
            yield ("done", entry), ("started", entry)
            yield from ((("stream", entry), ("done", waited)) for waited in entry.after)
            if ahead := last_on.get(entry.communicator):
                yield ("started", entry), ("done", ahead)
            elif entry.model == "lazy":
                yield ("made", entry.communicator), ("reached", entry)
                yield ("issued", entry), ("made", entry.communicator)
            if previous:
                is_held = previous.holds_the_host or luck == Luck.WORST
                yield ("reached", entry), ("done" if is_held else "issued", previous)
                yield ("stream", entry), ("stream", previous)
            previous = last_on[entry.communicator] = entry


def _between_ranks(entries: Sequence[Entry], luck: Luck) -> Iterator[tuple[Step, Step]]:
    for (sender, _), (receiver, _) in pairs(entries, by_tag=False):
        yield ("done", receiver), ("started", sender)
        if luck < Luck.BUFFERED:
            yield ("done", sender), ("started", receiver)
    for entry in entries:
        call = entry.calls[0]
        if call.position is None:
            continue
        gives = takes = True
        if luck == Luck.BUFFERED and call.root is not None:
            gives = (call.root == entry.rank) == (call.op in ("broadcast", "scatter"))
            takes = not gives
        if gives:
            yield ("met", (call.group, call.position)), ("started", entry)
        if takes:
            yield ("done", entry), ("met", (call.group, call.position))


def _hold_ups(circle: list[Step]) -> list[tuple[Entry, Entry]]:
    entries = [subject for _, subject in circle if isinstance(subject, Entry)]
    turn = next((at for at, one in enumerate(entries) if one.rank != entries[at - 1].rank), 0)
    by_rank = itertools.groupby(entries[turn:] + entries[:turn], lambda entry: entry.rank)
    stretches = (list(stretch) for _, stretch in by_rank)
    return [(one[0], one[-1]) for one in stretches if one[0] is not one[-1]]
