"""The rules of NCCL that can only be checked with all ranks' calls at hand."""

import collections
import itertools
from collections.abc import Collection, Container, Iterator, Sequence
from typing import get_args

from ...protocol.rules import Model, Rule
from ...protocol.text import name_ranks
from ...protocol.trace import Communicator, Site, TracedCall, Violation
from ..tables import name_group
from . import queues
from .queues import Entry, Half, Overlap

Found = tuple[Model | None, Violation]
"""A violation, with the model on which it was found, or None if it does not depend on a model."""

_ONLY_IF = {
    Overlap.BUFFERED: "",
    Overlap.SIDE_BY_SIDE: "once a message is too large for NCCL's buffers",
    Overlap.NONE: "when the GPU does not run the calls side by side",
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


def replay(
    traces: Sequence[queues.Trace], rules: Collection[Rule], made: Container[Communicator] = ()
) -> Iterator[Found]:
    """Yields the violations in the ranks' traces, on lazy and then on eager communicators.

    `traces` are by rank. `made` are the communicators that exist before the traces begin.
    """
    for model in get_args(Model):
        entries = queues.entries_of(traces, model, made)
        found = list(_of_pairs(entries))
        if model == "lazy":
            found += _of_first_batches(entries, len(traces))
            if "layout" in rules:
                layouts = _of_memory_orders(entries)
                yield from ((None, violation) for violation in itertools.islice(layouts, 1))
        if queues.stall(entries, Overlap.NONE):
            found += _of_circles(entries, rules)
        yield from ((model, violation) for violation in found if violation.rule in rules)


def most_certain(found: Sequence[Found]) -> list[Violation]:
    """Returns the violations to report, beginning with the one that is surest to go wrong.

    Only the first violation on each model is kept, since it may have caused the rest.
    """
    firsts = dict(reversed(found))
    told: dict[Rule, Violation] = {}
    for model in sorted(filter(None, firsts), key=lambda it: (_doubt(firsts[it]), it != "lazy")):
        violation = firsts[model]
        others = (one for other, one in found if other not in (model, None))
        twin = next((one for one in others if one.rule == violation.rule), None)
        if twin is None or _doubt(twin) > _doubt(violation):
            violation = violation._replace(only_on=model, elsewhere_if=twin.only_if if twin else "")
        told.setdefault(violation.rule, violation)
    violations = list(told.values())
    if None in firsts:
        violations.append(firsts[None])
    return violations


def _doubt(violation: Violation) -> int:
    """Returns 0 for a violation that always goes wrong, and more for one that needs worse luck."""
    if not violation.only_if:
        return 0
    return 2 if violation.only_if == _ONLY_IF[Overlap.NONE] else 1


def _of_memory_orders(entries: Sequence[Entry]) -> Iterator[Violation]:
    """Yields a violation for each call whose tensors lie in memory differently on its ranks.

    NCCL moves a dense tensor's raw memory, so every rank's tensor must be in the same order.
    """
    has_strides = any(call.strides for entry in entries for call in entry.calls)
    if not has_strides:
        return
    for halves in queues.meetings(entries):
        orders = [call.strides for _, call in halves]
        if len(set(orders)) > 1:
            yield Violation(
                "layout",
                f"the ranks' tensors of one {halves[0][1].title} lie in memory in different "
                "orders, so the elements are scrambled",
                "pass .contiguous() on every rank, and copy the result back if it is an output",
                tuple(
                    _site(*half, f"has the strides {order}" if order else "is contiguous")
                    for half, order in zip(halves, orders, strict=True)
                ),
            )


def _of_pairs(entries: Sequence[Entry]) -> Iterator[Violation]:
    """Yields the first violation of each rule that is about a send and its receive."""
    on_nccl = {id(send[1]): receive for send, receive in queues.pairs(entries, by_tag=False)}
    told: set[Rule] = set()
    by_tag = queues.pairs(entries, by_tag=True)
    for send, receive in sorted(by_tag, key=lambda pair: (pair[0][0].rank, pair[0][1].serial)):
        violation = _of_pair(send, receive, on_nccl.get(id(send[1])))
        if violation and violation.rule not in told:
            told.add(violation.rule)
            yield violation


def _of_pair(send: Half, receive: Half, instead: Half | None) -> Violation | None:
    """Returns what is wrong with a send and the receive that its tag means it for, or None.

    `instead` is the receive with which NCCL would pair the send.
    """
    both = (_site(*send), _site(*receive))
    if send[0].communicator != receive[0].communicator:
        batched, plain = both if send[0].is_batch else both[::-1]
        return Violation(
            "mixed-batch",
            f"rank {batched.rank}'s batch never meets rank {plain.rank}'s plain call, since they "
            "use different communicators, and both hang",
            "use batch_isend_irecv on both sides, or on neither",
            both,
        )
    if instead and instead[1] is not receive[1]:
        return Violation(
            "tags",
            f"tags are ignored, so rank {send[0].rank}'s {send[1].title} with tag {send[1].tag} "
            f"lands in the receive with tag {instead[1].tag}",
            "receive in the order of the sends",
            (both[0], _site(*receive, "is meant to get it"), _site(*instead, "gets it")),
        )
    if send[1].size != receive[1].size:
        return Violation(
            "recv-size",
            f"a {send[1].title} of {send[1].size} elements meets a buffer of {receive[1].size}, "
            "which hangs, or fills the buffer with wrong data",
            "receive into a buffer of the message's size; send that size first if it varies",
            both,
            "by size and transport",
        )
    return None


def _of_first_batches(entries: Sequence[Entry], size: int) -> Iterator[Violation]:
    """Yields a violation for each communicator that begins with a batch on only some members."""
    for (group, _), firsts in queues.first_entries(entries).items():
        batches = [entry for entry in firsts if entry.is_batch]
        absent = set(group[0] or range(size)).difference(entry.rank for entry in batches)
        if batches and absent:
            never = absent.difference(entry.rank for entry in firsts)
            name = name_group(group, batches[0].calls[0])
            unless = "unless their next call comes in time, which torch leaves undefined"
            yield Violation(
                "first-batch",
                f"a batch_isend_irecv is the first call on {name}, and hangs without "
                f"{name_ranks(never or absent)}",
                "have all members make a collective first, such as barrier()",
                tuple(_site(entry, entry.calls[0]) for entry in firsts),
                "" if never else unless,
            )


def _of_circles(entries: Sequence[Entry], rules: Collection[Rule]) -> Iterator[Violation]:
    """Yields a violation for each circle of waits, beginning with those that always hang."""
    # A circle within one group's transfers breaks the rule "crosswise". On lazy communicators,
    # batches have another queue than plain transfers, so they form a part of their own.
    parts: dict[object, list[Entry]] = collections.defaultdict(list)
    for entry in entries:
        is_eager_batch = entry.is_batch and entry.model == "eager"
        parts[entry.communicator[0], entry.is_plain_transfer or is_eager_batch].append(entry)
    crossed = [part for part in parts.values() if queues.stall(part, Overlap.NONE)]
    suspects: list[tuple[Rule, Sequence[Entry]]] = [("crosswise", part) for part in crossed]
    if "crosswise" not in rules:
        allowed = {entry for part in crossed for entry in part if entry.calls[0].position is None}
        entries = [entry for entry in entries if entry not in allowed]
    for overlap in reversed(Overlap):
        for rule, part in (*suspects, ("group-order", entries)):
            if rule in rules and (circle := queues.stall(part, overlap)):
                sites = [
                    site
                    for first, held in sorted(circle, key=lambda pair: pair[0].rank)
                    for site in (
                        _site(first, first.calls[0], "waits for a peer"),
                        _site(held, held.calls[0], "is held up behind it"),
                    )
                ]
                yield Violation(rule, *_CIRCLES[rule], tuple(sites), _ONLY_IF[overlap])


def _site(entry: Entry, call: TracedCall, role: str = "") -> Site:
    return Site(entry.rank, call, call.line, role)
