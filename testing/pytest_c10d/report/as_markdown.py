"""The Markdown report, for a CI job's summary."""

import re
from collections.abc import Iterable, Iterator, Sequence

from . import support, wording
from .records import Result, Run

# GitHub refuses a job summary of more than 1 MiB.
_MOST_LISTED = 300
_MARKS = {state: "\N{CROSS MARK} " * mark.isupper() + mark for state, mark in support.MARKS.items()}


def render(run: Run) -> str:
    return "\n\n".join(_blocks(run)) + "\n"


def _blocks(run: Run) -> Iterator[str]:
    """Yields the report's headings, paragraphs, lists and tables, in order."""
    yield f"# Conformance of {', '.join(map(_code, run.backends))}"
    whole = wording.headline(run)
    narrowing = wording.narrowing(run)
    yield f"**{whole.removesuffix(narrowing)}**" + (f" {_code(narrowing)}" if narrowing else "")
    if not run.complete:
        yield f"> **This run is incomplete:** {_code(run.stopped_by)}"
    if run.failed_by:
        yield f"> **This run has failed:** {_code(run.failed_by)}"
    if run.baseline:
        yield f"**{_code(wording.against_baseline(run.baseline))}**"
    yield ", ".join(f"{_plain(name)} {_code(value)}" for name, value in run.environment.items())
    yield _code(" ".join(run.command))
    yield from (f"> {_code(note)}" for note in run.notes)
    if run.baseline:
        for title, changes in wording.changes(run.baseline).items():
            lines = [f"{_code(change.id)}: {wording.transition(change)}" for change in changes]
            yield from _listing(title, lines)
    tables = support.tables(run)
    for table in tables:
        yield f"## {_plain(table.title)}"
        rows = (
            [_plain(name), *(_MARKS[cell.state] if cell else "" for cell in cells)]
            for name, cells in table.rows.items()
        )
        yield _table(["operation", *map(_plain, table.columns)], rows)
    if tables:
        yield support.LEGEND
    if areas := support.areas(run):
        yield "## Areas"
        rows = ([_plain(area), *map(str, counts.values())] for area, counts in areas.items())
        yield _table(["area", *wording.LABELS.values()], rows)
    yield from _listing("Failures", [_failure(run, test) for test in run.failures])
    known = (test for test in run.tests if test.outcome == "known_failure")
    yield from _listing("Known failures", [_failure(run, test) for test in known])


def _failure(run: Run, test: Result) -> str:
    told = test.reason or wording.failure(run, test)
    return f"**{test.kind}** {_code(test.name)}: {_code(told)}"


def _listing(title: str, lines: Sequence[str]) -> Iterator[str]:
    """Yields a heading and a list of at most `_MOST_LISTED` lines, or nothing for no lines."""
    if lines:
        yield f"## {title}"
        yield "\n".join(f"- {line}" for line in lines[:_MOST_LISTED])
    if len(lines) > _MOST_LISTED:
        yield f"And {len(lines) - _MOST_LISTED} more, which the JSON and HTML reports list."


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))


def _code(text: object) -> str:
    """Returns the text as a code span, the one place where no renderer makes links or emoji.

    A code span does not turn a name into a mention either.
    """
    line = wording.one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line or not line else f"{fence}{line}{fence}"


def _plain(text: str) -> str:
    """Returns harmless text as it is, and any other text as a code span.

    Bars are escaped, because in a table's cell a bar would end even a code span.
    """
    line = wording.one_line(text)
    is_harmless = re.fullmatch(r"[a-zA-Z0-9]+((_|:? |-)[a-zA-Z0-9]+)*", line)
    return line if is_harmless else _code(line).replace("|", "\\|")
