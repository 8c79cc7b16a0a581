"""Finds out which of the test's ranks form a default group that is not the runner's own.

Only their store tells two such groups apart, so each member leaves its number there.
"""

import contextlib
from typing import Any

_KEY = "pytest_c10d/member/{}"


def sign(store: Any, rank_in_group: int, rank: int) -> None:
    # A fake backend's store can do nothing.
    with contextlib.suppress(Exception):
        store.set(_KEY.format(rank_in_group), str(rank))


def read(store: Any, size: int) -> tuple[int, ...]:
    """Empty if some member has not signed, as with a backend that does not wait for them all."""
    keys = [_KEY.format(rank) for rank in range(size)]
    try:
        return tuple(int(store.get(key)) for key in keys) if store.check(keys) else ()
    except Exception:
        return ()
