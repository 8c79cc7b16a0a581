"""A model of NCCL's queues, which tells whether the ranks' calls would hang on NCCL.

The idea
--------
NCCL runs the calls of one communicator strictly in order, where gloo lets them pass each other. So
a program can finish on gloo and hang on NCCL. Nothing is simulated in time here. Each call is split
into steps, and each step needs certain other steps first. The ranks hang exactly if those needs
form a circle, which `stall` looks for. docs/nccl-rules.md states the model for users.

`entries_of` turns the traces into entries. An `Entry` is one place in a communicator's queue: a
call, or a whole batch. The communicators depend on the `Model`. An eager group has one, made with
the group. A lazy group has one for its collectives and batches, and one for each pair of ranks that
makes plain transfers. A lazy communicator is made by its first call, which blocks Python.

The steps
---------
A `Node` of the graph is a step's name and its subject. The first five steps belong to an entry.

    Step      Means                          Needs
    reached   Python has come to the call.   The rank's previous entry is issued, or is done if
                                             Python waits for it.
    issued    The call is in its queue.      It is reached, and its communicator is made.
    stream    The rank's stream lets it go.  Every entry that the rank has waited for is done.
    started   The GPU is running the call.   It is issued, the stream lets it go, and the entry
                                             ahead of it on its communicator is done.
    done      The call has finished.         It has started, and so has a transfer's other half.
                                             A collective has been met.
    made      A lazy communicator exists.    Each rank has reached its first entry there.
    met       A collective has its members.  Each member's entry has started.

`Overlap` says how much the hardware forgives. With `NONE`, Python is taken to wait for every entry.
With `BUFFERED`, a rank that only sends is done without its receivers, and a collective with a root
is met once the ranks that send have started. A circle that remains with `BUFFERED` always hangs.
A circle that needs less overlap hangs only sometimes.

Invariants
----------
- A list of entries goes rank by rank, and has each rank's entries in the order of its calls.
- More overlap only loosens needs. So if there is no circle with `NONE`, there is none at all.
- A transfer with no other half needs nothing of its peer. `unmatched` reports such calls.

Example
-------
Ranks 0 and 1 each receive from the other, and then send. All four calls use one communicator:

    rank 0's recv is done    needs   rank 1's send has started
    rank 1's send starts     needs   rank 1's recv is done, since that is ahead in the queue
    rank 1's recv is done    needs   rank 0's send has started
    rank 0's send starts     needs   rank 0's recv is done

That is a circle with any overlap. `stall` returns each rank's receive, with the send behind it.
If both ranks send first, the circle is gone with `BUFFERED`, so only large messages hang.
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
    """Calls overlap, and a rank that only sends need not wait for the receiver."""


@dataclass(eq=False)
class Entry:
    """One place in a rank's queue: a call, or a whole batch."""

    rank: int
    communicator: Communicator
    model: Model
    is_first: bool
    """Whether this entry is the rank's first on a communicator that has yet to be made."""
    calls: list[TracedCall] = field(default_factory=list)
    after: list["Entry"] = field(default_factory=list)
    """The entries that the rank has waited for since it issued its previous entry."""

    @property
    def is_batch(self) -> bool:
        return self.calls[0].is_batched

    @property
    def is_plain_transfer(self) -> bool:
        return self.calls[0].op in POINT_TO_POINT and not self.is_batch

    @property
    def holds_the_host(self) -> bool:
        """Tells whether Python waits for the entry, as in a barrier or a call on objects.

        Other calls only order the GPU's stream, even if they are not async.
        """
        call = self.calls[0]
        return call.op == "barrier" or ("object" in call.name and call.op != "send")


Trace = list[TracedCall | Waited]
Half = tuple[Entry, TracedCall]
"""One rank's side of a transfer or a collective: the call, and the entry that holds it."""
Node = tuple[str, object]
"""A step in the graph of needs: its name, and its entry, communicator or collective."""


def entries_of(
    traces: Sequence[Trace], model: Model, made: Container[Communicator] = ()
) -> list[Entry]:
    """Returns the entries of the traces, rank by rank, with each rank's in order.

    `made` are the communicators that exist already.
    """
    entries: dict[tuple[int, int | None], Entry] = {}
    used = set()
    for rank, trace in enumerate(traces):
        waited: list[Entry] = []
        for record in trace:
            key = (rank, record.entry)
            if isinstance(record, Waited):
                if key in entries:
                    waited.append(entries[key])
                continue
            if key not in entries:
                communicator = record.communicator(rank, model)
                is_first = (rank, communicator) not in used and communicator not in made
                entries[key] = Entry(rank, communicator, model, is_first, after=waited)
                waited = []
                used.add((rank, communicator))
            entries[key].calls.append(record)
    return list(entries.values())


def pairs(entries: Iterable[Entry], *, by_tag: bool) -> Iterator[tuple[Half, Half]]:
    """Yields each send with its receive, paired by their tags or else as NCCL pairs them."""
    pairing = Pairing()
    owners = {}
    for entry in entries:
        for call in entry.calls:
            if call.op in POINT_TO_POINT:
                owners[id(call)] = entry
                channel = (call.group, call.tag) if by_tag else entry.communicator
                if pair := pairing.add(Transfer(entry.rank, call), channel):
                    send, receive = ((owners[id(one.call)], one.call) for one in pair)
                    yield send, receive


def meetings(entries: Sequence[Entry]) -> list[Sequence[Half]]:
    """Returns the sets of calls that have met on the backend that really ran them.

    A set is a send and its receive, or all members' calls of one collective.
    """
    collectives: dict[object, list[Half]] = collections.defaultdict(list)
    for entry in entries:
        call = entry.calls[0]
        if call.position is not None:
            collectives[call.group, call.position].append((entry, call))
    whole = (halves for halves in collectives.values() if len(halves) >= halves[0][1].group_size)
    return [*pairs(entries, by_tag=True), *whole]


def first_entries(entries: Iterable[Entry]) -> dict[Communicator, list[Entry]]:
    """Returns, for each lazy communicator, the entries that make it."""
    firsts = collections.defaultdict(list)
    for entry in entries:
        if entry.is_first:
            firsts[entry.communicator].append(entry)
    return firsts


def unfinished(entries: Sequence[Entry]) -> set[Entry]:
    """Returns the entries that may be affected by calls which have not been read yet.

    No circle can join these entries to the rest, so the rest can be checked and dropped.
    """
    met = meetings(entries)
    matched = {id(call) for halves in met for _, call in halves}
    following = {one: after for one, after in itertools.pairwise(entries) if one.rank == after.rank}
    # A rank's last call may yet be refused, or be a batch that has more parts.
    due = [e for e in entries if e not in following or not matched.issuperset(map(id, e.calls))]
    linked = [[entry for entry, _ in halves] for halves in met]
    for (_, pair), firsts in first_entries(entries).items():
        linked.append(firsts)
        member_count = len(pair) or firsts[0].calls[0].group_size
        if len(firsts) < member_count:
            due += firsts
    links = collections.defaultdict(list)
    for ring in linked:
        # Linking them in a ring lets each of these entries lead to all the others.
        for one, other in itertools.pairwise([*ring, ring[0]]):
            links[one].append(other)
    found: set[Entry] = set()
    while due:
        entry = due.pop()
        if entry not in found:
            found.add(entry)
            due += (following.get(entry, entry), *links[entry])
    return found


def stall(entries: Sequence[Entry], overlap: Overlap) -> list[tuple[Entry, Entry]]:
    """Returns a circle of waits among the entries, or an empty list if all of them finish.

    Each pair is an entry that waits for a peer, and the entry of the same rank that it holds up.
    `entries` must go rank by rank, with each rank's in order.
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
    """Yields the needs that follow from each rank's own order, as (step, needed step)."""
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
    """Yields the needs that transfers and collectives have of peers, as (step, needed step)."""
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
    """Returns the first and last entry of each stretch of a circle that lies within one rank."""
    entries = [subject for _, subject in circle if isinstance(subject, Entry)]
    turn = next((at for at, one in enumerate(entries) if one.rank != entries[at - 1].rank), 0)
    by_rank = itertools.groupby(entries[turn:] + entries[:turn], lambda entry: entry.rank)
    stretches = (list(stretch) for _, stretch in by_rank)
    return [(one[0], one[-1]) for one in stretches if one[0] is not one[-1]]
