"""Helpers with which reports name ranks, and shorten long texts."""

from collections.abc import Iterable
from typing import TypeVar

_MOST_NAMED_SINGLY = 8
LONGEST_TEXT = 24_000

_T = TypeVar("_T")


def alike(values: Iterable[tuple[int, _T]]) -> dict[_T, list[int]]:
    """Returns the ranks that have each value, given pairs of a rank and its value."""
    ranks: dict[_T, list[int]] = {}
    for rank, value in values:
        ranks.setdefault(value, []).append(rank)
    return ranks


def name_ranks(ranks: Iterable[int]) -> str:
    """Returns "rank 0, rank 2" for a few ranks, and "ranks 0-11" for many.

    A few ranks are each named in full, so that a search for "rank 2" finds them.
    """
    ordered = sorted(set(ranks))
    if len(ordered) <= _MOST_NAMED_SINGLY:
        return ", ".join(f"rank {rank}" for rank in ordered)
    return f"ranks {list_ranks(ordered)}"


def count_ranks(count: int) -> str:
    """Returns a count with its noun, such as "1 rank" or "2 ranks"."""
    return f"{count} rank{'s' * (count != 1)}"


def list_ranks(ranks: Iterable[int]) -> str:
    """Returns the ranks' numbers, as "0, 1, 2" for a few ranks and as ranges for many."""
    ordered = sorted(set(ranks))
    is_short = len(ordered) <= _MOST_NAMED_SINGLY
    return ", ".join(map(str, ordered)) if is_short else in_ranges(ordered)


def in_ranges(ranks: Iterable[int]) -> str:
    """Returns the ranks' numbers as ranges, such as "0-3, 6"."""
    members = set(ranks)
    ordered = sorted(members)
    starts = [rank for rank in ordered if rank - 1 not in members]
    ends = [rank for rank in ordered if rank + 1 not in members]
    return ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


def cut(text: str, longest: int = LONGEST_TEXT) -> str:
    """Returns the text, with its middle cut out if it is longer than `longest`."""
    if len(text) <= longest:
        return text
    head = longest // 3
    return f"{text[:head]} ... {len(text) - longest:,} characters cut ... {text[head - longest :]}"


def by_reason(tests: Iterable[tuple[str, str]]) -> list[str]:
    """Returns one line for each reason, given pairs of a test and its reason.

    The commonest is first.
    """
    grouped: dict[str, list[str]] = {}
    for test, why in dict.fromkeys(tests):
        grouped.setdefault(why, []).append(test)
    return [
        f"{some[0] if len(some) == 1 else f'{len(some)} tests, such as {some[0]}'}: {why}"
        for why, some in sorted(grouped.items(), key=lambda pair: -len(pair[1]))
    ]
