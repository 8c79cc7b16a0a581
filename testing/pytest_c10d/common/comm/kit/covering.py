"""Covering arrays: few rows in which every wanted pair of values occurs. Pure.

allpairspy does not serve: where some values exclude each other, it leaves out pairs that are valid.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

Choice = tuple[str, Any]
"""A factor's name, and one of its values."""


def cover(
    factors: Mapping[str, Sequence[Any]],
    paired: Collection[str],
    clashes: Callable[[dict[str, Any]], bool],
    costly: Collection[Choice] = (),
) -> list[dict[str, Any]]:
    """Rows that have every value, and every pair with a value of a `paired` factor.

    `clashes` gets two choices, and says if no row may have both. A `costly` choice is made only
    where a pair needs it. The first row has each factor's first value, as far as those go together.
    """
    choices = [(name, value) for name, values in factors.items() for value in values]
    banned = frozenset(frozenset(pair) for pair in _pairs_of(choices) if clashes(dict(pair)))
    rows = _cover(tuple(choices), frozenset(paired), banned, frozenset(costly))
    return list(rows) if all(factors.values()) else []


@functools.cache
def _cover(
    choices: tuple[Choice, ...],
    paired: frozenset[str],
    banned: frozenset[frozenset[Choice]],
    costly: frozenset[Choice],
) -> tuple[dict[str, Any], ...]:
    """Many operations and sizes have the same factors."""
    factors: dict[str, list[Any]] = {}
    for name, value in choices:
        factors.setdefault(name, []).append(value)
    pairs = _pairs_of(choices)
    wanted = [pair for pair in pairs if pair[0][0] in paired or pair[1][0] in paired]
    missing = dict.fromkeys(map(frozenset, [*([one] for one in choices), *wanted]))
    uses: collections.Counter[Choice] = collections.Counter()

    def merit(choice: Choice, row: list[Choice]) -> tuple[int, bool, int]:
        news = sum(frozenset((choice, other)) in missing for other in (choice, *row))
        return -news, choice in costly, uses[choice]

    def complete(row: list[Choice]) -> list[Choice] | None:
        taken = dict(row)
        name = next((name for name in factors if name not in taken), None)
        if name is None:
            return row
        options = ((name, value) for value in factors[name])
        fitting = [a for a in options if not any(frozenset((a, b)) in banned for b in row)]
        rows = (complete([*row, one]) for one in sorted(fitting, key=lambda a: merit(a, row)))
        return next(filter(None, rows), None)

    rows = []
    for start in list(missing):
        if start in missing and start not in banned and (row := complete(list(start))):
            rows.append(dict(row))
            uses.update(row)
            for pair in itertools.combinations_with_replacement(row, 2):
                missing.pop(frozenset(pair), None)
    return tuple(rows)


def _pairs_of(choices: Sequence[Choice]) -> list[tuple[Choice, Choice]]:
    return [pair for pair in itertools.combinations(choices, 2) if pair[0][0] != pair[1][0]]
