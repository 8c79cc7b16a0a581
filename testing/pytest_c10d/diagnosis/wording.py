"""The words of deadlock and mismatch reports."""

from collections.abc import Sequence

from ..protocol.reports import Finding
from ..protocol.trace import NEW_GROUP, Call, Status
from ..protocol.words import list_ranks, name_ranks
from . import advice
from .deadlock import Stuck, other_tag
from .ledger import Ledger, Mismatch, Transfer, uneven_exchange
from .tables import by_rank, describe, last_calls, name_group, place, signature
from .unmatched import Unmatched

_ASPECTS = {"op": "operation", "reduce_op": "reduce op", "exchange": "split sizes"}
_FROM_CPP = "a collective issued from C++"
_MOST_NAMED = 8


def deadlock(stuck: Sequence[Stuck], statuses: Sequence[Status], ledger: Ledger) -> Finding:
    waits = {one.rank: one for one in stuck}
    rows = []
    for rank, status in enumerate(statuses):
        if one := waits.get(rank):
            rows.append((rank, (_described(one), place(status.line), name_ranks(one.waits_for))))
        else:
            rows.append((rank, ("(frozen)" if status.is_frozen else "(finished)", "", "")))
    table = by_rank(("call", "at", "waits for"), rows)
    headline = f"deadlock: {_cause(waits, statuses, ledger)}."
    return Finding("hang", headline, f"{table}\n\n{last_calls(ledger)}")


def mismatch(found: Mismatch, ledger: Ledger) -> Finding:
    rows = [(rank, (describe(call), place(call.line))) for rank, call in found.calls.items()]
    detail = f"{by_rank(('call', 'at'), rows)}\n\n{last_calls(ledger)}"
    return Finding("wrong", f"{_disagreement(found, ledger)}.", detail)


def unmatched(left: Sequence[Unmatched], ledger: Ledger) -> Finding:
    rows = [
        (it.rank, (_described(it), place(it.call.line) if it.call else "?", name_ranks(it.absent)))
        for it in left
    ]
    first = left[0]
    headline = (
        f"unmatched call: rank {first.rank} issued {_title(first)}, "
        f"which {name_ranks(first.absent)} never matched"
        f"{advice.on({first.rank: first.call}, first.absent, ledger)}."
    )
    table = by_rank(("call", "at", "not matched by"), rows)
    return Finding("wrong", headline, f"{table}\n\n{last_calls(ledger)}")


def oversized(send: Transfer, receive: Transfer) -> str:
    return (
        f"the receive buffer is larger than its message: {_transfer(send, receive)}. "
        f"The last {_elements(receive.call) - _elements(send.call)} of its "
        f"{receive.call.size} elements are not part of it, and NCCL may hang or overwrite them"
    )


def _elements(call: Call) -> int:
    assert isinstance(call.size, int)
    return call.size


def _transfer(send: Transfer, receive: Transfer) -> str:
    sent, taken = (f"{one.call.dtype}{list(one.call.shape)}" for one in (send, receive))
    return (
        f"rank {send.rank} sends {sent} at {place(send.call.line)}, but rank {receive.rank} "
        f"receives it into {taken} at {place(receive.call.line)}"
    )


def _cause(stuck: dict[int, Stuck], statuses: Sequence[Status], ledger: Ledger) -> str:
    if ledger.mismatch:
        return _disagreement(ledger.mismatch, ledger)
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
        if (
            one.call
            and one.call.peer is not None
            and (other := other_tag(one.rank, one.call, ledger))
        ):
            return (
                f"the tags differ: rank {one.rank} calls {one.call.title} with tag {one.call.tag}, "
                f"but rank {one.call.peer} calls {other.title} with tag {other.tag}"
            )
    for one in stuck.values():
        if frozen := [rank for rank in one.waits_for if statuses[rank].is_frozen]:
            return (
                f"rank {one.rank} waits in {_title(one)} for {name_ranks(frozen)}, which froze, "
                "and no timeout ends that wait before the deadline"
            )
        if done := [rank for rank in one.waits_for if rank not in stuck]:
            return (
                f"rank {one.rank} waits in {_title(one)} for {name_ranks(done)}, which finished "
                f"without the matching call{advice.on({one.rank: one.call}, done, ledger)}"
            )
    path = [next(iter(stuck))]
    while (following := stuck[path[-1]].waits_for[0]) not in path:
        path.append(following)
    circle = path[path.index(following) :]
    steps = [f"rank {rank} in {_title(stuck[rank])}" for rank in circle]
    if len(steps) > _MOST_NAMED:
        steps[3:-1] = [f"{len(steps) - 4} more"]
    remedy = advice.on({rank: stuck[rank].call for rank in circle}, (), ledger)
    return f"a circle of waits: {' -> '.join(steps)} -> rank {following}{remedy}"


def _described(one: Stuck | Unmatched) -> str:
    return describe(one.call) if one.call else f"{_FROM_CPP} on {name_group(one.group, one.call)}"


def _title(one: Stuck | Unmatched) -> str:
    title = one.call.title if one.call else _FROM_CPP
    if one.call and one.call.purpose:
        title += f" ({advice.NAMES[one.call.purpose]})"
    return f"{title} on {name_group(one.group, one.call)}" if one.group[0] else title


def _disagreement(found: Mismatch, ledger: Ledger) -> str:
    first = next(iter(found.calls.values()))
    if found.aspect == "making":
        lists = {r: f"[{list_ranks(c.making[2])}]" for r, c in found.calls.items() if c.making}
        return (
            f"mismatch in the members of {first.title}: {_sides(lists, 'passed')}; every rank "
            "must make every group, with the same ranks and in the same order"
        )
    assert first.group is not None
    what, group = _ASPECTS.get(found.aspect, found.aspect), name_group(first.group, first)
    if first.position is None:
        send, receive = (Transfer(*side) for side in found.calls.items())
        return f"mismatch in the {what} of a transfer on {group}: {_transfer(send, receive)}"
    at = f"at collective #{first.position + 1} on {group}"
    if ledger.has_mismatch_between_threads():
        threads = {
            rank: f"{call.title} from {call.thread or 'the main thread'}"
            for rank, call in found.calls.items()
        }
        remedy = advice.on_threads(found.calls.values())
        return f"two threads use one group: {at}, {_sides(threads, 'called')}; {remedy}"
    remedy = advice.on(found.calls, (), ledger)
    if len({call.purpose for call in found.calls.values()}) > 1:
        return f"mismatch {at}: {_meeting(found.calls)}{remedy}"
    of = "" if found.aspect == "op" else f" of {first.title}"
    of += f" for {advice.NAMES[first.purpose]}" if first.purpose else ""
    where = f"mismatch in the {what}{of} {at}"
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
    alike: dict[str, list[int]] = {}
    for rank, value in sorted(values.items(), reverse=True):
        alike.setdefault(value, []).append(rank)
    # The fewest first: that is the odd one out.
    sides = sorted(alike.items(), key=lambda side: len(side[1]))
    told = [f"{name_ranks(who)} {verb} {value}" for value, who in sides]
    return ", but ".join(told[:_MOST_NAMED]) + (", and so on" if len(told) > _MOST_NAMED else "")


def _meeting(calls: dict[int, Call]) -> str:
    """The user's own call first."""
    alike: dict[tuple[str, str], list[int]] = {}
    for rank, call in sorted(calls.items()):
        purpose = advice.NAMES[call.purpose] if call.purpose else ""
        alike.setdefault((purpose, signature(call)), []).append(rank)
    first, *rest = (
        f"{purpose}, {call}, on {name_ranks(who)}" if purpose else f"{name_ranks(who)}'s {call}"
        for (purpose, call), who in sorted(alike.items())
    )
    return f"{first} met {' and '.join(rest[:_MOST_NAMED])}"
