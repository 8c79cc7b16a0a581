"""How reports name ranks, and shorten long texts."""

from collections.abc import Iterable
from typing import TypeVar

_MOST_NAMED_SINGLY = 8
LONGEST_TEXT = 24_000

_T = TypeVar("_T")


def alike(values: Iterable[tuple[int, _T]]) -> dict[_T, list[int]]:
    """From ranks and their values to the ranks that have each value."""
    ranks: dict[_T, list[int]] = {}
    for rank, value in values:
        ranks.setdefault(value, []).append(rank)
    return ranks


def name_ranks(ranks: Iterable[int]) -> str:
    """Each in full, so that a search for "rank 2" finds it; in ranges once there are many."""
    ordered = sorted(set(ranks))
    if len(ordered) <= _MOST_NAMED_SINGLY:
        return ", ".join(f"rank {rank}" for rank in ordered)
    return f"ranks {list_ranks(ordered)}"


def count_ranks(count: int) -> str:
    return f"{count} rank{'s' * (count != 1)}"


def list_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(set(ranks))
    is_short = len(ordered) <= _MOST_NAMED_SINGLY
    return ", ".join(map(str, ordered)) if is_short else in_ranges(ordered)


def in_ranges(ranks: Iterable[int]) -> str:
    members = set(ranks)
    ordered = sorted(members)
    starts = [rank for rank in ordered if rank - 1 not in members]
    ends = [rank for rank in ordered if rank + 1 not in members]
    return ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


def cut(text: str, longest: int = LONGEST_TEXT) -> str:
    """Keeps the head and the tail of a long text."""
    if len(text) <= longest:
        return text
    head = longest // 3
    return f"{text[:head]} ... {len(text) - longest:,} characters cut ... {text[head - longest :]}"


def by_reason(tests: Iterable[tuple[str, str]]) -> list[str]:
    """From tests and their reasons, one line for each reason. The commonest comes first."""
    grouped: dict[str, list[str]] = {}
    for test, why in dict.fromkeys(tests):
        grouped.setdefault(why, []).append(test)
    return [
        f"{some[0] if len(some) == 1 else f'{len(some)} tests, such as {some[0]}'}: {why}"
        for why, some in sorted(grouped.items(), key=lambda pair: -len(pair[1]))
    ]
