"""The words of deadlock and mismatch reports."""

import linecache
import os
from collections.abc import Sequence

from ..protocol.reports import Finding
from ..protocol.trace import ANY_SOURCE, NEW_GROUP, Call, GroupKey, Line, Status
from ..protocol.words import list_ranks, name_ranks
from .deadlock import Stuck, other_tag
from .ledger import Ledger, Mismatch, uneven_exchange
from .unmatched import Unmatched

_ASPECTS = {"op": "operation", "reduce_op": "reduce op", "exchange": "split sizes"}
_FROM_CPP = "a collective issued from C++"
_MOST_ROWS = 20


def deadlock(stuck: Sequence[Stuck], statuses: Sequence[Status], ledger: Ledger) -> Finding:
    by_rank = {one.rank: one for one in stuck}
    rows = [("rank", "call", "at", "waits for")]
    for rank, status in enumerate(statuses):
        if one := by_rank.get(rank):
            call = describe(one.call) if one.call else f"{_FROM_CPP} on {_name(one.group)}"
            rows.append((str(rank), call, _place(status.line), name_ranks(one.waits_for)))
        else:
            rows.append((str(rank), "(frozen)" if status.is_frozen else "(finished)", "", ""))
    headline = f"deadlock: {_cause(by_rank, statuses, ledger)}."
    return Finding("hang", headline, f"{_table(rows)}\n\n{last_calls(ledger)}")


def mismatch(found: Mismatch, ledger: Ledger) -> Finding:
    rows = [("rank", "call", "at")]
    rows += [(str(r), describe(call), _place(call.line)) for r, call in sorted(found.calls.items())]
    return Finding("wrong", f"{_disagreement(found)}.", f"{_table(rows)}\n\n{last_calls(ledger)}")


def unmatched(left: Sequence[Unmatched], ledger: Ledger) -> Finding:
    rows = [("rank", "call", "at", "not matched by")]
    for one in left[:_MOST_ROWS]:
        call = describe(one.call) if one.call else f"{_FROM_CPP} on {_name(one.group)}"
        place = _place(one.call.line) if one.call else "?"
        rows.append((str(one.rank), call, place, name_ranks(one.absent)))
    first = left[0]
    headline = (
        f"unmatched call: rank {first.rank} issued {_title(first)}, "
        f"which {name_ranks(first.absent)} never matched."
    )
    return Finding("wrong", headline, f"{_table(rows)}\n\n{last_calls(ledger)}")


def last_calls(ledger: Ledger) -> str:
    alike: dict[str, list[int]] = {}
    for rank, calls in enumerate(ledger.recent):
        lines = (
            ("  " if call.position is None else f"  #{call.position + 1} ")
            + f"{describe(call)} at {_place(call.line)}"
            + (f", while handling {call.handling}" if call.handling else "")
            for call in calls
        )
        alike.setdefault("\n".join(lines) or "  (none)", []).append(rank)
    return "\n".join(f"Last calls of {name_ranks(ranks)}:\n{text}" for text, ranks in alike.items())


def describe(call: Call) -> str:
    details = []
    if call.dtype:
        details.append(f"{call.dtype}{list(call.shape)}")
    if call.reduce_op:
        details.append(call.reduce_op)
    if call.root is not None:
        details.append(f"root={call.root}")
    if call.peer is not None:
        peer = "any" if call.peer == ANY_SOURCE else call.peer
        details.append(f"{'dst' if call.op == 'send' else 'src'}={peer}, tag={call.tag}")
    if call.group and call.group[0]:
        details.append(_name(call.group))
    return f"{call.title}({', '.join(details)})"


def _cause(stuck: dict[int, Stuck], statuses: Sequence[Status], ledger: Ledger) -> str:
    if ledger.mismatch:
        return _disagreement(ledger.mismatch)
    for one in stuck.values():
        if one.clash:
            return (
                f"mismatch on {_name(one.group)}: rank {one.rank} is in {one.clash[0]} where "
                f"{name_ranks(one.waits_for)} is in {one.clash[1]}{_ddp_advice(statuses)}"
            )
        if one.call and one.call.op == NEW_GROUP:
            waiting = name_ranks(rank for rank, it in stuck.items() if it.group == one.group)
            return (
                f"{name_ranks(one.waits_for)} did not make the {one.call.title} call for "
                f"{_name(one.group)} that holds up {waiting}; every rank must make the same such "
                "calls in the same order"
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
                f"without the matching call{_ddp_advice(statuses)}"
            )
    path = [next(iter(stuck))]
    while (following := stuck[path[-1]].waits_for[0]) not in path:
        path.append(following)
    circle = path[path.index(following) :]
    steps = [f"rank {rank} in {_title(stuck[rank])}" for rank in circle]
    return f"a circle of waits: {' -> '.join(steps)} -> rank {following}"


def _title(one: Stuck | Unmatched) -> str:
    title = one.call.title if one.call else _FROM_CPP
    return f"{title} on {_name(one.group)}" if one.group[0] else title


def _ddp_advice(statuses: Sequence[Status]) -> str:
    if not any(status.in_ddp for status in statuses):
        return ""
    return "; under DDP every rank must take the same number of steps, or use join()"


def _disagreement(found: Mismatch) -> str:
    first = next(iter(found.calls.values()))
    assert first.group is not None and first.position is not None
    what, group = _ASPECTS.get(found.aspect, found.aspect), _name(first.group)
    of = "" if found.aspect == "op" else f" of {first.title}"
    where = f"mismatch in the {what}{of} at collective #{first.position + 1} on {group}"
    if found.aspect == "exchange":
        return next(
            f"{where}: rank {a} sends {sizes[0]} elements to rank {b}, which expects {sizes[1]}"
            for a, sender in sorted(found.calls.items())
            for b, receiver in sorted(found.calls.items())
            if (sizes := uneven_exchange(sender, receiver))
        )
    values: dict[object, list[int]] = {}
    for rank, call in sorted(found.calls.items(), reverse=True):
        if (value := getattr(call, found.aspect)) is not None:
            values.setdefault(str(list(value)) if isinstance(value, tuple) else value, []).append(
                rank
            )
    # The fewest first: that is the odd one out.
    sides = sorted(values.items(), key=lambda side: len(side[1]))
    verb = "called" if found.aspect == "op" else "passed"
    return f"{where}: " + ", but ".join(f"{name_ranks(who)} {verb} {value}" for value, who in sides)


def _name(group: GroupKey) -> str:
    return f"group [{list_ranks(group[0])}]" if group[0] else "the default group"


def _place(line: Line) -> str:
    path, number = line
    return f"{os.path.basename(path)}:{number}" if path else "?"


def source_line(line: Line) -> str:
    return f"{_place(line)}: {linecache.getline(*line).strip()}".rstrip(": ")


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
