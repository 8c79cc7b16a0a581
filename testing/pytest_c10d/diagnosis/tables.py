"""Formats calls, source lines and tables of ranks for reports."""

import linecache
import os
from collections.abc import Iterable, Sequence

from ..protocol.text import alike, in_ranges, list_ranks, name_ranks
from ..protocol.trace import ANY_SOURCE, GroupKey, Line, TracedCall
from .findings import History
from .remedies import NAMES

_MOST_ROWS = 20
_MOST_HISTORIES = 8
_FEWEST_TO_SHARE_A_ROW = 3


def by_rank(headings: Sequence[str], rows: Iterable[tuple[int, Sequence[str]]]) -> str:
    """Returns a table with a row for each rank.

    Three or more ranks with equal cells share a row.
    """
    merged: list[tuple[int, tuple[str, ...]]] = []
    for cells, ranks in alike(dict.fromkeys((rank, tuple(cells)) for rank, cells in rows)).items():
        if len(ranks) >= _FEWEST_TO_SHARE_A_ROW:
            merged.append((min(ranks), (f"ranks {in_ranges(ranks)}", *cells)))
        else:
            merged += [(rank, (str(rank), *cells)) for rank in ranks]
    merged.sort(key=lambda row: row[0])
    return aligned([("rank", *headings), *(cells for _, cells in merged)], _MOST_ROWS)


def aligned(rows: Sequence[Sequence[str]], most: int | None = None) -> str:
    """Returns the rows as aligned columns: the headings in the first row, and up to `most` more."""
    shown = rows if most is None else rows[: most + 1]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    more = [f"... and {len(rows) - len(shown)} more rows"] if len(rows) > len(shown) else []
    return "\n".join([*lines, *more])


def last_calls(history: History) -> str:
    """Returns a list of each rank's last calls. Ranks that made the same calls share a list."""
    kinds = alike(enumerate("\n".join(map(_past_call, calls)) for calls in history.last_calls))
    told = [
        f"Last calls of {name_ranks(who)}:\n{text or '  (none)'}" for text, who in kinds.items()
    ]
    if rest := [rank for ranks in list(kinds.values())[_MOST_HISTORIES:] for rank in ranks]:
        told[_MOST_HISTORIES:] = [f"Those of {name_ranks(rest)} differ again, and are left out."]
    return "\n".join(told)


def _past_call(call: TracedCall) -> str:
    number = "" if call.position is None else f"#{call.position + 1} "
    handling = f", while handling {call.handling}" if call.handling else ""
    return f"  {number}{describe(call)} at {place(call.line)}{handling}"


def describe(call: TracedCall) -> str:
    """Returns a call's signature, with what torch made the call for if torch made it."""
    return signature(call) + (f" for {NAMES[call.purpose]}" if call.purpose else "")


def signature(call: TracedCall) -> str:
    """Returns a call as a report shows it, such as "all_reduce(float32[4], SUM)"."""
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
    if call.making:
        details.append(name_group((call.making[2], "", 0), call))
    elif call.group and call.group[0]:
        details.append(name_group(call.group, call))
    return f"{call.title}({', '.join(details)})"


def name_group(group: GroupKey, call: TracedCall | None) -> str:
    """Returns a group's name for a report. `call` is any call on that group, if one is known."""
    if not group[0]:
        return "the default group"
    kind = "group"
    if call and (name := call.dimension):
        number = name.removeprefix("dim_")
        kind = f"mesh dimension {number}" if number.isdecimal() else f'mesh dimension "{name}"'
    return f"{kind} [{list_ranks(group[0])}]"


def place(line: Line) -> str:
    """Returns "file.py:12", with the library function that made the call if there is one."""
    path, number, function = line
    if not path and function:
        return function
    where = f"{os.path.basename(path)}:{number}" if path else "?"
    return f"{where}, in {function}" if function else where


def source_line(line: Line) -> str:
    """Returns a line's place, followed by the source code on that line."""
    return f"{place(line)}: {linecache.getline(*line[:2]).strip()}".rstrip(": ")
