"""Turns findings into the words of a report."""

import functools
from collections.abc import Mapping, Sequence

from ..protocol.text import alike, list_ranks, name_ranks
from ..protocol.trace import NEW_GROUP, TracedCall
from . import drift, remedies, tables, training
from .call_log import uneven_exchange
from .findings import Deadlock, Drift, Finding, Harm, Mismatch, OpenCall, Violations
from .pairing import Transfer
from .rules import wording as rules
from .tables import by_rank, name_group, place, signature

_ASPECTS = {"op": "operation", "reduce_op": "reduce op", "exchange": "split sizes"}
_FROM_CPP = "a collective issued from C++"
_MOST_NAMED = 8


def describe(found: Finding) -> tuple[str, str]:
    """Returns the headline of a finding's report, and the detail that goes below it."""
    if isinstance(found, Violations):
        return rules.describe(found.violations)
    if isinstance(found, Drift):
        return drift.describe(found)
    if isinstance(found, Harm):
        return training.describe(found)
    # The names are cached, since most ranks wait for the same peers.
    names = functools.cache(name_ranks)
    rows: dict[int, Sequence[str]]
    if isinstance(found, Deadlock):
        rows = {
            rank: ("(frozen)" if status.is_frozen else "(finished)", "", "")
            for rank, status in enumerate(found.statuses)
        }
        for one in found.stuck:
            line = found.statuses[one.rank].line
            rows[one.rank] = (_described(one), place(line), names(one.waits_for))
        headline = f"deadlock: {_cause(found)}"
        table = by_rank(("call", "at", "waits for"), rows.items())
    elif isinstance(found, Mismatch):
        rows = {rank: (tables.describe(it), place(it.line)) for rank, it in found.calls.items()}
        headline = _disagreement(found)
        table = by_rank(("call", "at"), rows.items())
    else:
        first = found.calls[0]
        headline = (
            f"unmatched call: rank {first.rank} issued {_title(first)}, "
            f"which {names(first.waits_for)} never matched"
            f"{remedies.for_calls({first.rank: first.call}, first.waits_for, found.history)}"
        )
        lines = [(it, place(it.call.line) if it.call else "?") for it in found.calls]
        listed = ((it.rank, (_described(it), at, names(it.waits_for))) for it, at in lines)
        table = by_rank(("call", "at", "not matched by"), listed)
    return f"{headline}.", f"{table}\n\n{tables.last_calls(found.history)}"


def oversized(send: Transfer, receive: Transfer) -> str:
    """Returns the warning for a receive whose buffer is larger than the message that it gets."""
    sent = send.call.size
    room = receive.call.size
    assert isinstance(sent, int) and isinstance(room, int)
    return (
        f"the receive buffer is larger than its message: {_transfer(send, receive)}. The last "
        f"{room - sent} of its {room} elements are not part of it, "
        "and NCCL may hang or overwrite them"
    )


def _transfer(send: Transfer, receive: Transfer) -> str:
    sent, taken = (f"{one.call.dtype}{list(one.call.shape)}" for one in (send, receive))
    return (
        f"rank {send.rank} sends {sent} at {place(send.call.line)}, but rank {receive.rank} "
        f"receives it into {taken} at {place(receive.call.line)}"
    )


def _cause(found: Deadlock) -> str:
    """Returns the words for a deadlock's most specific cause, or else for its circle of waits."""
    if found.mismatch:
        return _disagreement(found.mismatch)
    stuck = {one.rank: one for one in found.stuck}
    for one in stuck.values():
        group = name_group(one.group, one.call)
        if one.clash:
            return (
                f"mismatch on {group}: rank {one.rank} is in {one.clash[0]} where "
                f"{name_ranks(one.waits_for)} is in {one.clash[1]}"
            )
        if one.call and one.call.op == NEW_GROUP:
            waiting = name_ranks(rank for rank, it in stuck.items() if it.group == one.group)
            return (
                f"{name_ranks(one.waits_for)} did not make the {one.call.title} call for "
                f"{group} that holds up {waiting}; every rank must make the same "
                "such calls in the same order"
            )
        if one.call and (other := one.other_tag):
            return (
                f"the tags differ: rank {one.rank} calls {one.call.title} with tag {one.call.tag}, "
                f"but rank {one.call.peer} calls {other.title} with tag {other.tag}"
            )
    for one in stuck.values():
        waits = f"rank {one.rank} waits in {_title(one)} for"
        if frozen := [rank for rank in one.waits_for if found.statuses[rank].is_frozen]:
            why = "which froze, and no timeout ends that wait before the deadline"
            return f"{waits} {name_ranks(frozen)}, {why}"
        if done := [rank for rank in one.waits_for if rank not in stuck]:
            remedy = remedies.for_calls({one.rank: one.call}, done, found.history)
            return f"{waits} {name_ranks(done)}, which finished without the matching call{remedy}"
    path: dict[int, int] = {}
    following = next(iter(stuck))
    while following not in path:
        path[following] = len(path)
        following = stuck[following].waits_for[0]
    circle = list(path)[path[following] :]
    steps = [f"rank {rank} in {_title(stuck[rank])}" for rank in circle]
    if len(steps) > _MOST_NAMED:
        steps[3:-1] = [f"{len(steps) - 4} more"]
    remedy = remedies.for_calls({rank: stuck[rank].call for rank in circle}, (), found.history)
    return f"a circle of waits: {' -> '.join(steps)} -> rank {following}{remedy}"


def _described(one: OpenCall) -> str:
    from_cpp = f"{_FROM_CPP} on {name_group(one.group, None)}"
    return tables.describe(one.call) if one.call else from_cpp


def _title(one: OpenCall) -> str:
    title = one.call.title if one.call else _FROM_CPP
    if one.call and one.call.purpose:
        title += f" ({remedies.NAMES[one.call.purpose]})"
    return f"{title} on {name_group(one.group, one.call)}" if one.group[0] else title


def _disagreement(found: Mismatch) -> str:
    """Returns the headline of a mismatch, which says what differs and on which ranks."""
    first = next(iter(found.calls.values()))
    if found.aspect == "making":
        lists = {r: f"[{list_ranks(c.making[2])}]" for r, c in found.calls.items() if c.making}
        return (
            f"mismatch in the members of {first.title}: {_sides(lists, 'passed')}; every rank "
            "must make every group, with the same ranks and in the same order"
        )
    assert first.group is not None
    what = _ASPECTS.get(found.aspect, found.aspect)
    group = name_group(first.group, first)
    if first.position is None:
        send, receive = (Transfer(*side) for side in found.calls.items())
        return f"mismatch in the {what} of a transfer on {group}: {_transfer(send, receive)}"
    at = f"at collective #{first.position + 1} on {group}"
    if found.is_between_threads:
        threads = {
            rank: f"{call.title} from {call.thread or 'the main thread'}"
            for rank, call in found.calls.items()
        }
        remedy = remedies.for_threads(found.calls.values())
        return f"two threads use one group: {at}, {_sides(threads, 'called')}; {remedy}"
    remedy = remedies.for_calls(found.calls, (), found.history)
    if len({call.purpose for call in found.calls.values()}) > 1:
        return f"mismatch {at}: {_meeting(found.calls)}{remedy}"
    of = "" if found.aspect == "op" else f" of {first.title}"
    of += f" for {remedies.NAMES[first.purpose]}" if first.purpose else ""
    where = f"mismatch in the {what}{of} {at}"
    if found.aspect == "module":
        verb = "gathers" if "gather" in first.op else "reduces the gradients of"
        modules = alike((rank, call.module) for rank, call in sorted(found.calls.items()))
        told = (
            f"rank {who[0]} {verb} {repr(name) if name else 'the root'}"
            for name, who in modules.items()
            if name is not None
        )
        return f"{where}: {', '.join(told)}; every rank must run the same modules in the same order"
    if found.aspect == "exchange":
        return next(
            f"{where}: rank {a} sends {sizes[0]} elements to rank {b}, which expects {sizes[1]}"
            for a, sender in sorted(found.calls.items())
            for b, receiver in sorted(found.calls.items())
            if (sizes := uneven_exchange(sender, receiver))
        )
    values = {
        rank: str(list(value) if isinstance(value, tuple) else value)
        for rank, call in found.calls.items()
        if (value := getattr(call, found.aspect)) is not None
    }
    return f"{where}: {_sides(values, 'called' if found.aspect == 'op' else 'passed')}{remedy}"


def _sides(values: dict[int, str], verb: str) -> str:
    """Returns a clause such as "rank 1 passed 3, but rank 0, rank 2 passed 4"."""
    # The side with the fewest ranks comes first, since it is the odd one out.
    sides = sorted(alike(sorted(values.items(), reverse=True)).items(), key=lambda it: len(it[1]))
    told = [f"{name_ranks(who)} {verb} {value}" for value, who in sides]
    return ", but ".join(told[:_MOST_NAMED]) + (", and so on" if len(told) > _MOST_NAMED else "")


def _meeting(calls: Mapping[int, TracedCall]) -> str:
    """Returns a clause that says which calls have met, beginning with the user's own call."""
    kinds = alike(
        (rank, (remedies.NAMES[call.purpose] if call.purpose else "", signature(call)))
        for rank, call in calls.items()
    )
    first, *rest = (
        f"{purpose}, {call}, on {name_ranks(who)}" if purpose else f"{name_ranks(who)}'s {call}"
        for (purpose, call), who in sorted(kinds.items())
    )
    return f"{first} met {' and '.join(rest[:_MOST_NAMED])}"
