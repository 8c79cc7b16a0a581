"""With EXPECTTEST_ACCEPT, writes the values that the ranks have agreed on into the tests' files."""

import os
from collections.abc import Iterable, Sequence
from typing import Any
from unittest import mock

import expecttest

from ..protocol.reports import InlineValue


def write(values: Iterable[Sequence[Any]]) -> list[str]:
    """Writes the values into the tests' files, and returns a message for each that it could not.

    Each item of `values` holds the fields of an `InlineValue`.
    """
    places: dict[tuple[str, int], list[InlineValue]] = {}
    for met in (InlineValue(*fields) for fields in values):
        places.setdefault((met.path, met.lineno), []).append(met)
    problems = []
    # Each file is edited from the bottom up, so that no edit moves the line of another.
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
