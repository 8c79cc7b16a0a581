"""Chooses the variations that a test gets, and describes each in words. The module does no I/O."""

from ..protocol.variation import LONGEST_HOLD, Variation
from .notes import Notes

_MOST_RANKS = 4
_MOST_THREADS = 3
_OTHER_SEEDS = 2
_SHARE_OF_A_TIMEOUT = 0.25


def variations(plain: Notes) -> list[Variation]:
    """Returns the variations to run, given the notes of the test's plain, passing run."""
    size = plain.size
    last = plain.size - 1
    hold = round(min(LONGEST_HOLD, plain.shortest_timeout * _SHARE_OF_A_TIMEOUT), 3)
    late = range(size) if size <= _MOST_RANKS else (0, size // 2, last)
    planned = [Variation("late", rank, hold=hold) for rank in late if size > 1]
    threaded = [rank for rank, names in sorted(plain.threads.items()) if len(names) > 1]
    if threaded:
        names = sorted(plain.threads[threaded[0]])[:_MOST_THREADS]
        planned += (Variation("thread", threaded[0], (name,), hold) for name in names)
    planned += (Variation("clock", rank) for rank in (0, last) if size > 1)
    planned += (Variation("seed", number + 1) for number in range(_OTHER_SEEDS))
    return planned


def describe(variation: Variation, notes: Notes) -> str:
    """Returns the words which say that a test fails under this variation."""
    rank = f"rank {variation.number}"
    if variation.kind == "late":
        where = (notes.places.get(place, f"at {place}") for place in variation.where)
        return f"fails when {rank} is late {' and '.join(where)}".strip()
    if variation.kind == "thread":
        return f"fails when the thread {variation.where[0]!r} of {rank} is late"
    if variation.kind == "clock":
        return f"fails when the clock of {rank} is ahead of the others'"
    return "fails with other seeds for hashes and random numbers"
