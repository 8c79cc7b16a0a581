"""The report for a terminal or a CI log.

Text from a test or a backend is given to rich as `Text`, so that it is never read as markup.
"""

from collections.abc import Iterator
from typing import Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..backends.capabilities import DTYPES
from . import support, wording
from .records import Result, Run

_STYLES = {
    "passed": "green",
    "known_failure": "yellow",
    "fixed": "yellow",
    "unsupported": "dim",
    "skipped": "dim",
    "incomplete": "yellow",
    "empty": "yellow",
    "error": "red",
}
_FAILED = "bold red"
_MOST_COLUMNS = 100
_SHORTER = {"float8_": "", "e4m3fn": "e4m3", "float": "f", "complex": "c", "uint": "u", "int": "i"}


def show(run: Run, console: Console) -> None:
    """Prints the support tables, the totals, the failures, the changes and the notes of a run."""
    tables = support.tables(run)
    for table in tables:
        say(console, f"\n{wording.one_line(table.title)}", "bold")
        for part in _parts(table, min(console.width, _MOST_COLUMNS)):
            console.print(part)
    if tables:
        console.print(Text(support.LEGEND, "dim"), width=min(console.width, _MOST_COLUMNS))
    if run.tests:
        console.print()
        console.print(_areas(run))
    if run.failures:
        say(console, "\nFailures", "bold")
    for test in run.failures:
        kind = (f"{test.state:5}", _STYLES.get(test.state, _FAILED))
        told = f" {wording.one_line(test.name)}: {wording.failure(run, test)}"
        console.print(Text.assemble(kind, told), soft_wrap=True)
    if run.baseline:
        for title, changes in wording.changes(run.baseline).items():
            if changes:
                say(console, f"\n{title}", "bold")
            for change in changes:
                say(console, f"{wording.one_line(change.id)}: {wording.transition(change)}")
    console.print()
    if version := run.environment.get("backend_version"):
        say(console, f"Backend: {wording.one_line(version)}")
    for note in (*run.notes, *wording.problems(run)):
        say(console, note, "yellow")


def show_verdict(run: Run, console: Console) -> None:
    """Prints the run's verdict and the baseline's. The last line agrees with the exit status."""
    lines = [(wording.headline(run), _STYLES.get(run.verdict, _FAILED))]
    if run.baseline:
        if run.baseline.regressed:
            style = _FAILED
        elif run.is_accepted:
            style = "green"
        else:
            style = "yellow"
        decides = run.is_accepted or run.baseline.regressed
        lines.insert(1 if decides else 0, (wording.against_baseline(run.baseline), style))
    for text, style in lines:
        say(console, text, style)


def say(console: Console, text: str, style: str = "") -> None:
    """Prints text without wrapping it, so that a line can be copied and searched for."""
    console.print(Text(wording.visible(text), style), soft_wrap=True)


def _parts(table: support.Table, width: int) -> Iterator[Table]:
    """Yields the table, cut into as many parts as it takes to fit the width."""
    headings = list(table.columns)
    if len(_fitting(table, headings, width)) > 1:
        headings = [_shortened(heading) for heading in headings]
    for group in _fitting(table, headings, width):
        part = _grid("", [headings[index] for index in group], "center")
        for name, cells in table.rows.items():
            part.add_row(Text(wording.one_line(name)), *(_mark(cells[index]) for index in group))
        yield part


def _fitting(table: support.Table, headings: list[str], width: int) -> list[list[int]]:
    """Returns the columns' indices, in groups that each fit the width."""
    room = width - max(len(wording.one_line(name)) for name in table.rows)
    groups: list[list[int]] = [[]]
    left = room
    for index, heading in enumerate(headings):
        needed = max(len(heading), *(len(_mark(row[index])) for row in table.rows.values())) + 1
        if needed > left and groups[-1]:
            groups.append([])
            left = room
        groups[-1].append(index)
        left -= needed
    return groups


def _shortened(column: str) -> str:
    """Returns a dtype's short name, such as "f32", and any other heading unchanged."""
    if column in DTYPES:
        for long, short in _SHORTER.items():
            column = column.replace(long, short)
    return column


def _mark(test: Result | None) -> Text:
    return Text(support.MARKS[test.state], _STYLES.get(test.state, _FAILED)) if test else Text()


def _areas(run: Run) -> Table:
    grid = _grid("area", list(wording.LABELS.values()), "right")
    for area, counts in support.areas(run).items():
        cells = (Text(str(n or ""), _STYLES.get(outcome, _FAILED)) for outcome, n in counts.items())
        grid.add_row(Text(wording.one_line(area)), *cells)
    return grid


def _grid(corner: str, columns: list[str], justify: Literal["center", "right"]) -> Table:
    grid = Table(box=None, padding=(0, 0, 0, 1), pad_edge=False)
    grid.add_column(corner, overflow="fold")
    for column in columns:
        grid.add_column(Text(wording.one_line(column)), justify=justify, overflow="fold")
    return grid
