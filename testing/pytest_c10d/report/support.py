"""The support tables and the totals by area, as every format shows them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..backends.capabilities import DTYPES, OPERATIONS, REDUCE_OPS
from .records import BY_SEVERITY, Outcome, Result, Run, count

OTHER = "other"
MARKS = {
    "passed": "ok",
    "unsupported": "-",
    "known_failure": "known",
    "fixed": "fixed",
    "skipped": "skip",
    **{kind: kind.upper() for kind in ("wrong", "error", "hang", "crash")},
}
LEGEND = (
    "ok: right. -: unsupported, as declared. known: a known failure. fixed: one that passes now. "
    f"WRONG: a wrong result. ERROR: raised. {OTHER}: the worst of the operation's other tests."
)


class Table(NamedTuple):
    """A support table, with a row for each operation and a column for each dtype or reduce op."""

    title: str
    columns: Sequence[str]
    rows: dict[str, list[Result | None]]
    """For each operation, the worst test of each column, or None where none was run."""


def tables(run: Run) -> list[Table]:
    """Returns each backend's tables by dtype and by reduce op, leaving out the empty ones."""
    found = []
    for backend in dict.fromkeys(test.backend for test in run.tests):
        tests = [test for test in run.tests if test.backend == backend and test.operation]
        by_dtype = [(test.dtype or OTHER, test) for test in tests if not test.reduce_op]
        by_reduce_op = [(test.reduce_op, test) for test in tests if test.reduce_op]
        prefix = f"{backend}: " if backend else ""
        found.append(_table(f"{prefix}operation by dtype", by_dtype, (*DTYPES, OTHER)))
        found.append(_table(f"{prefix}operation by reduce op", by_reduce_op, REDUCE_OPS))
    return [table for table in found if table.rows]


def areas(run: Run) -> dict[str, dict[Outcome, int]]:
    """Returns, for each area, the number of tests with each outcome."""
    names = sorted({test.area for test in run.tests})
    return {name: count(test for test in run.tests if test.area == name) for name in names}


def _table(title: str, placed: list[tuple[str, Result]], usual_columns: Sequence[str]) -> Table:
    """Builds a table from pairs of a column and a test. Each cell keeps its worst test."""
    worst_last = sorted(placed, key=lambda pair: BY_SEVERITY.index(pair[1].state), reverse=True)
    cells = {(test.operation or "", column): test for column, test in worst_last}
    columns = _in_order((column for _, column in cells), usual_columns)
    operations = _in_order((operation for operation, _ in cells), OPERATIONS)
    rows = {name: [cells.get((name, column)) for column in columns] for name in operations}
    return Table(title, columns, rows)


def _in_order(names: Iterable[str], usual: Sequence[str]) -> list[str]:
    """Returns the distinct names: first those in `usual`, in its order, then the rest sorted."""
    present = set(names)
    return [name for name in usual if name in present] + sorted(present.difference(usual))
