"""With EXPECTTEST_ACCEPT, the ranks' expectations are compared, then written once."""

import os
from collections.abc import Iterable

from ..protocol.reports import Expectation, Finding, PhaseResult
from ..protocol.words import name_ranks


def disagreement(result: PhaseResult) -> Finding | None:
    seen: dict[tuple[str, int], dict[str, list[int]]] = {}
    for known in result.ranks:
        for met in known.report.expectations if known.report else ():
            seen.setdefault((met.path, met.lineno), {}).setdefault(met.actual, []).append(
                known.rank
            )
    for (path, lineno), values in seen.items():
        if len(values) > 1:
            lines = (f"  {name_ranks(ranks)}: {actual!r}" for actual, ranks in values.items())
            headline = f"cannot accept {path}:{lineno}, because the values there differ"
            return Finding("wrong", headline, "\n".join(sorted(lines)))
    return None


def write(expectations: Iterable[Expectation]) -> list[str]:
    """Edit the files, and return what could not be accepted."""
    from unittest import mock

    import expecttest

    places: dict[tuple[str, int], list[Expectation]] = {}
    for met in expectations:
        places.setdefault((met.path, met.lineno), []).append(met)
    problems = []
    # From the bottom up, so that no edit moves the line of another.
    for (path, lineno), here in sorted(places.items(), reverse=True):
        if len({met.actual for met in here}) > 1:
            problems.append(
                f"cannot accept {path}:{lineno}, because the tests' values there differ"
            )
            continue
        position = expecttest.PositionInfo(path, lineno)
        try:
            with mock.patch.dict(os.environ, EXPECTTEST_ACCEPT="1"):
                expecttest.assert_expected_inline(here[0].actual, here[0].expected, pos=position)
        except (AssertionError, OSError) as error:
            problems.append(f"cannot accept {path}:{lineno}: {error}")
    return problems
