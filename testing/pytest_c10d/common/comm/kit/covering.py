"""Builds covering arrays: short lists of test cases in which every wanted pair of values occurs.

An operation has too many combinations of arguments to try them all. Many bugs need only two
particular values to meet, such as one dtype and one reduce op, and one case tries many pairs at
once. So a few cases can try every pair.

A *factor* is something that varies, such as the dtype. A *choice* is a factor with one of its
values. A *row* is a test case, and has one choice for each factor. Two choices *clash* if no row
may have both.

The search is greedy:

1. List what is missing: every choice by itself, then every pair of choices of which at least one
   belongs to a `paired` factor.
2. Start a row with the first entry that is still missing.
3. Fill in the other factors in their order, leaving out the values that clash with the row. Prefer
   the value that covers the most missing entries, then a value that is not costly, then the value
   that earlier rows have used least. If no value fits, go back and try the next best value of the
   factor before.
4. Strike the row's choices and pairs from the list, and go on with step 2. An entry with which no
   row can be completed is passed over.

For example, take the dtypes float32 and int32, the ops SUM and AVG, and async off and on. All
three factors are paired, and int32 clashes with AVG:

    dtype    op   async
    float32  SUM  off
    int32    SUM  on
    float32  AVG  on
    int32    SUM  off
    float32  AVG  off

No row has a clash, and every wanted pair that some valid row could have is in a row. The list is
short, but need not be the shortest. Nothing is random, so every rank computes the same rows.

This module is pure: it uses neither torch nor pytest. The allpairspy package cannot replace it,
since that package leaves out valid pairs where some values exclude each other.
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
    """Returns rows that hold every value, and every pair that involves a `paired` factor.

    `clashes` gets two choices, and tells whether no row may have both. A `costly` choice is made
    only where a pair needs it. The first row has each factor's first value, as far as those values
    go together. If a factor has no values, there are no rows.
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
    """Searches for the rows. It is cached, since many operations and sizes share their factors."""
    factors: dict[str, list[Any]] = {}
    for name, value in choices:
        factors.setdefault(name, []).append(value)
    pairs = _pairs_of(choices)
    wanted = [pair for pair in pairs if pair[0][0] in paired or pair[1][0] in paired]
    singles = [(choice,) for choice in choices]
    # The dict serves as a set that keeps its order.
    missing = dict.fromkeys(map(frozenset, [*singles, *wanted]))
    uses: collections.Counter[Choice] = collections.Counter()

    def merit(choice: Choice, row: list[Choice]) -> tuple[int, bool, int]:
        """Returns a sort key that puts the best choice for the row first."""
        newly_covered = sum(frozenset((choice, other)) in missing for other in (choice, *row))
        return -newly_covered, choice in costly, uses[choice]

    def complete(row: list[Choice]) -> list[Choice] | None:
        """Returns the row with a choice for every factor, or None if clashes prevent that."""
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
        if start not in missing or start in banned:
            continue
        row = complete(list(start))
        if row:
            rows.append(dict(row))
            uses.update(row)
            for pair in itertools.combinations_with_replacement(row, 2):
                missing.pop(frozenset(pair), None)
    return tuple(rows)


def _pairs_of(choices: Sequence[Choice]) -> list[tuple[Choice, Choice]]:
    """Returns every pair of choices that belong to two different factors."""
    return [pair for pair in itertools.combinations(choices, 2) if pair[0][0] != pair[1][0]]
