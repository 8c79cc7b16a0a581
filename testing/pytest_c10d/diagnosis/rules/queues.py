"""A model of NCCL's queues, with lazy or with eager communicators.

Every step of a call needs certain other steps first, so the ranks hang exactly if those needs form
a circle. docs/nccl-rules.md states the model in words.
"""

import collections
import enum
import graphlib
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ...protocol.rules import Model
from ...protocol.trace import POINT_TO_POINT, Communicator, TracedCall, Waited
from ..pairing import Pairing, Transfer


class Overlap(enum.IntEnum):
    """How far the hardware lets calls overlap, and so how much it forgives."""

    NONE = 0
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
    model: Model
    is_first: bool
    """It is the rank's first on a communicator that has yet to be made."""
    calls: list[TracedCall] = field(default_factory=list)
    after: list["Entry"] = field(default_factory=list)
    """The entries that the rank has waited for since it issued the one before."""

    @property
    def is_batch(self) -> bool:
        return self.calls[0].is_batched

    @property
    def is_plain_transfer(self) -> bool:
        return self.calls[0].op in POINT_TO_POINT and not self.is_batch

    @property
    def holds_the_host(self) -> bool:
        """Whether Python waits for it. Other calls only order the stream, even blocking ones."""
        call = self.calls[0]
        return call.op == "barrier" or ("object" in call.name and call.op != "send")


Trace = list[TracedCall | Waited]
Half = tuple[Entry, TracedCall]
Node = tuple[str, object]


def entries_of(
    traces: Sequence[Trace], model: Model, made: Container[Communicator] = ()
) -> list[Entry]:
    """Rank by rank, each rank's in order. `made` are the communicators that exist already."""
    entries: dict[tuple[int, int | None], Entry] = {}
    used = set()
    for rank, trace in enumerate(traces):
        waited: list[Entry] = []
        for record in trace:
            key = (rank, record.entry)
            if isinstance(record, Waited):
                waited += [entries[key]] if key in entries else []
                continue
            if key not in entries:
                communicator = record.communicator(rank, model)
                is_first = (rank, communicator) not in used and communicator not in made
                entries[key], waited = Entry(rank, communicator, model, is_first, after=waited), []
                used.add((rank, communicator))
            entries[key].calls.append(record)
    return list(entries.values())


def pairs(entries: Iterable[Entry], *, by_tag: bool) -> Iterator[tuple[Half, Half]]:
    """Each send with its receive: as the tags say, or else as NCCL pairs them."""
    pairing, owners = Pairing(), {}
    for entry in entries:
        for call in entry.calls:
            if call.op in POINT_TO_POINT:
                owners[id(call)] = entry
                channel = (call.group, call.tag) if by_tag else entry.communicator
                if pair := pairing.add(Transfer(entry.rank, call), channel):
                    send, receive = ((owners[id(one.call)], one.call) for one in pair)
                    yield send, receive


def meetings(entries: Sequence[Entry]) -> list[Sequence[Half]]:
    """The calls that have met on the backend: each send and its receive, and each collective's."""
    collectives: dict[object, list[Half]] = collections.defaultdict(list)
    for entry in entries:
        if (call := entry.calls[0]).position is not None:
            collectives[call.group, call.position].append((entry, call))
    whole = (halves for halves in collectives.values() if len(halves) >= halves[0][1].group_size)
    return [*pairs(entries, by_tag=True), *whole]


def first_entries(entries: Iterable[Entry]) -> dict[Communicator, list[Entry]]:
    """For each lazy communicator, the entries that make it."""
    firsts = collections.defaultdict(list)
    for entry in (one for one in entries if one.is_first):
        firsts[entry.communicator].append(entry)
    return firsts


def unfinished(entries: Sequence[Entry]) -> set[Entry]:
    """The entries that calls yet to be read may bear on. No circle can join them to the rest."""
    met = meetings(entries)
    matched = {id(call) for halves in met for _, call in halves}
    following = {one: after for one, after in itertools.pairwise(entries) if one.rank == after.rank}
    # A rank's last call may yet be refused, or be a batch that has more parts.
    due = [e for e in entries if e not in following or not matched.issuperset(map(id, e.calls))]
    linked = [[entry for entry, _ in halves] for halves in met]
    for (_, pair), firsts in first_entries(entries).items():
        linked.append(firsts)
        due += firsts if len(firsts) < (len(pair) or firsts[0].calls[0].group_size) else ()
    links = collections.defaultdict(list)
    for one, other in (two for some in linked for two in itertools.pairwise([*some, some[0]])):
        links[one].append(other)
    found: set[Entry] = set()
    while due:
        if (entry := due.pop()) not in found:
            found.add(entry)
            due += (following.get(entry, entry), *links[entry])
    return found


def stall(entries: Sequence[Entry], overlap: Overlap) -> list[tuple[Entry, Entry]]:
    """A circle, as entries that wait for a peer, each with the one of its rank that it holds up.

    `entries` are rank by rank, each rank's in order. Empty if all of them finish.
    """
    graph: graphlib.TopologicalSorter[Node] = graphlib.TopologicalSorter()
    for step, needed in itertools.chain(
        _within_ranks(entries, overlap), _between_ranks(entries, overlap)
    ):
        graph.add(step, needed)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return _hold_ups(error.args[1][1:])
    return []


def _within_ranks(entries: Sequence[Entry], overlap: Overlap) -> Iterator[tuple[Node, Node]]:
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
            elif entry.model == "lazy" and entry.is_first:
                yield ("made", entry.communicator), ("reached", entry)
                yield ("issued", entry), ("made", entry.communicator)
            if previous:
                is_held = previous.holds_the_host or overlap == Overlap.NONE
                yield ("reached", entry), ("done" if is_held else "issued", previous)
                yield ("stream", entry), ("stream", previous)
            previous = last_on[entry.communicator] = entry


def _between_ranks(entries: Sequence[Entry], overlap: Overlap) -> Iterator[tuple[Node, Node]]:
    for (sender, _), (receiver, _) in pairs(entries, by_tag=False):
        yield ("done", receiver), ("started", sender)
        if overlap < Overlap.BUFFERED:
            yield ("done", sender), ("started", receiver)
    for entry in entries:
        call = entry.calls[0]
        if call.position is None:
            continue
        gives = takes = True
        if overlap == Overlap.BUFFERED and call.root is not None:
            gives = (call.root == entry.rank) == (call.op in ("broadcast", "scatter"))
            takes = not gives
        if gives:
            yield ("met", (call.group, call.position)), ("started", entry)
        if takes:
            yield ("done", entry), ("met", (call.group, call.position))


def _hold_ups(circle: list[Node]) -> list[tuple[Entry, Entry]]:
    entries = [subject for _, subject in circle if isinstance(subject, Entry)]
    turn = next((at for at, one in enumerate(entries) if one.rank != entries[at - 1].rank), 0)
    by_rank = itertools.groupby(entries[turn:] + entries[:turn], lambda entry: entry.rank)
    stretches = (list(stretch) for _, stretch in by_rank)
    return [(one[0], one[-1]) for one in stretches if one[0] is not one[-1]]
