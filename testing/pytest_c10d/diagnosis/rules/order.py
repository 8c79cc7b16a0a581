"""The rules that take all ranks' calls to check."""

import collections
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import get_args

from ...protocol.rules import Breach, Communicator, Event, Issued, Model, Rule, Witness
from ...protocol.trace import ANY_SOURCE, Call, GroupKey
from ...protocol.words import name_ranks
from ..tables import name_group
from . import queues
from .queues import Entry, Half, Luck

_ONLY_IF = {
    Luck.BUFFERED: "",
    Luck.SIDE_BY_SIDE: "once a message is too large for NCCL's buffers",
    Luck.WORST: "when the GPU does not run the calls side by side",
}
_CIRCLES: dict[Rule, tuple[str, str]] = {
    "crosswise": (
        "the ranks' transfers wait for each other, and hang",
        "put them in one batch_isend_irecv, or let one side send first and the other receive first",
    ),
    "group-order": (
        "the ranks start these calls in different orders, and hang",
        "start them in the same order on every rank, whether they are on two groups, or are one "
        "group's collectives and its transfers",
    ),
}


def breaches(
    traces: Mapping[int, Sequence[Event]],
    members: Mapping[GroupKey, Sequence[int]],
    rules: Collection[Rule],
) -> Iterator[Breach]:
    """Of matched calls on the groups in `members`. Of each model, only the first can be trusted."""
    found = {model: list(_replay(traces, members, rules, model)) for model in get_args(Model)}
    firsts = [(model, listed[0]) for model, listed in found.items() if listed]
    told: set[Rule] = set()
    for model, breach in sorted(firsts, key=lambda first: _doubt(first[1])):
        if breach.rule not in told:
            told.add(breach.rule)
            others = (one for other in found if other != model for one in found[other])
            twin = next((one for one in others if one.rule == breach.rule), None)
            if twin is None or _doubt(twin) > _doubt(breach):
                breach = replace(breach, only_on=model, elsewhere_if=twin.only_if if twin else "")
            yield breach
    if "layout" in rules:
        yield from itertools.islice(_of_memory_orders(traces, members), 1)


def _doubt(breach: Breach) -> int:
    return 0 if not breach.only_if else 2 if breach.only_if == _ONLY_IF[Luck.WORST] else 1


def _entries(
    traces: Mapping[int, Sequence[Event]], members: Mapping[GroupKey, Sequence[int]], model: Model
) -> list[Entry]:
    every = [e for rank in sorted(traces) for e in queues.entries_of(rank, traces[rank], model)]
    unclear = {call.group for entry in every for call in entry.calls if call.peer == ANY_SOURCE}
    return [e for e in every if e.communicator[0] in members and e.communicator[0] not in unclear]


def _replay(
    traces: Mapping[int, Sequence[Event]],
    members: Mapping[GroupKey, Sequence[int]],
    rules: Collection[Rule],
    model: Model,
) -> Iterator[Breach]:
    entries = _entries(traces, members, model)
    first_batches = _of_first_batches(entries, members) if model == "lazy" else ()
    for breach in (*_of_pairs(entries), *first_batches):
        if breach.rule in rules:
            yield breach
    if queues.stall(entries, Luck.WORST):
        yield from _of_circles(entries, rules)


def _of_memory_orders(
    traces: Mapping[int, Sequence[Event]], members: Mapping[GroupKey, Sequence[int]]
) -> Iterator[Breach]:
    """NCCL moves a dense tensor's memory as it lies, so all ranks' must lie alike."""
    issued = (event for trace in traces.values() for event in trace if isinstance(event, Issued))
    strides = {id(event.call): event.strides for event in issued if event.strides}
    entries = _entries(traces, members, "lazy") if strides else []
    collectives: dict[object, list[Half]] = collections.defaultdict(list)
    for entry in entries:
        if (call := entry.calls[0]).position is not None:
            collectives[call.group, call.position].append((entry, call))
    for halves in (*queues.pairs(entries, by_tag=True), *collectives.values()):
        orders = [strides.get(id(call)) for _, call in halves]
        if len(set(orders)) > 1:
            yield Breach(
                "layout",
                f"the ranks' tensors of one {halves[0][1].title} lie in memory in different "
                "orders, so the elements are scrambled",
                "pass .contiguous() on every rank, and copy the result back if it is an output",
                tuple(
                    _witness(*half, f"has the strides {order}" if order else "is contiguous")
                    for half, order in zip(halves, orders, strict=True)
                ),
            )


def _of_pairs(entries: Sequence[Entry]) -> Iterator[Breach]:
    on_nccl = {id(send[1]): receive for send, receive in queues.pairs(entries, by_tag=False)}
    told: set[Rule] = set()
    for send, receive in queues.pairs(entries, by_tag=True):
        breach = _of_pair(send, receive, on_nccl.get(id(send[1])))
        if breach and breach.rule not in told:
            told.add(breach.rule)
            yield breach


def _of_pair(send: Half, receive: Half, instead: Half | None) -> Breach | None:
    both = (_witness(*send), _witness(*receive))
    if send[0].communicator != receive[0].communicator:
        batched, plain = both if send[0].is_batch else both[::-1]
        return Breach(
            "mixed-batch",
            f"rank {batched.rank}'s batch never meets rank {plain.rank}'s plain call, since they "
            "use different communicators, and both hang",
            "use batch_isend_irecv on both sides, or on neither",
            both,
        )
    if instead and instead[1] is not receive[1]:
        return Breach(
            "tags",
            f"tags are ignored, so rank {send[0].rank}'s {send[1].title} with tag {send[1].tag} "
            f"lands in the receive with tag {instead[1].tag}",
            "receive in the order of the sends",
            (both[0], _witness(*receive, "is meant to get it"), _witness(*instead, "gets it")),
        )
    if send[1].size != receive[1].size:
        return Breach(
            "recv-size",
            f"a {send[1].title} of {send[1].size} elements meets a buffer of {receive[1].size}, "
            "which hangs, or fills the buffer with wrong data",
            "receive into a buffer of the message's size; send that size first if it varies",
            both,
            "by size and transport",
        )
    return None


def _of_first_batches(
    entries: Sequence[Entry], members: Mapping[GroupKey, Sequence[int]]
) -> Iterator[Breach]:
    firsts: dict[Communicator, dict[int, Entry]] = collections.defaultdict(dict)
    for entry in entries:
        firsts[entry.communicator].setdefault(entry.rank, entry)
    for (group, _), by_rank in firsts.items():
        batches = [entry for entry in by_rank.values() if entry.is_batch]
        absent = set(members[group]).difference(entry.rank for entry in batches)
        if batches and absent:
            never, name = absent - by_rank.keys(), name_group(group, batches[0].calls[0])
            yield Breach(
                "first-batch",
                f"a batch_isend_irecv is the first call on {name}, and hangs without "
                f"{name_ranks(never or absent)}",
                "have all members make a collective first, such as barrier()",
                tuple(_witness(entry, entry.calls[0]) for entry in by_rank.values()),
                ""
                if never
                else "unless their next call comes in time, which torch leaves undefined",
            )


def _of_circles(entries: Sequence[Entry], rules: Collection[Rule]) -> Iterator[Breach]:
    # A circle within one group's transfers is crosswise. Lazy batches queue apart from the rest.
    parts: dict[object, list[Entry]] = collections.defaultdict(list)
    for entry in entries:
        is_eager_batch = entry.is_batch and entry.model == "eager"
        parts[entry.communicator[0], entry.is_plain_transfer or is_eager_batch].append(entry)
    crossed = [part for part in parts.values() if queues.stall(part, Luck.WORST)]
    suspects: list[tuple[Rule, Sequence[Entry]]] = [("crosswise", part) for part in crossed]
    if "crosswise" not in rules:
        allowed = {entry for part in crossed for entry in part if entry.calls[0].position is None}
        entries = [entry for entry in entries if entry not in allowed]
    for luck in reversed(Luck):
        for rule, part in (*suspects, ("group-order", entries)):
            if rule in rules and (circle := queues.stall(part, luck)):
                witnesses = [
                    witness
                    for first, held in sorted(circle, key=lambda pair: pair[0].rank)
                    for witness in (
                        _witness(first, first.calls[0], "waits for a peer"),
                        _witness(held, held.calls[0], "is held up behind it"),
                    )
                ]
                yield Breach(rule, *_CIRCLES[rule], tuple(witnesses), _ONLY_IF[luck])


def _witness(entry: Entry, call: Call, role: str = "") -> Witness:
    return Witness(entry.rank, call, call.line, role)
