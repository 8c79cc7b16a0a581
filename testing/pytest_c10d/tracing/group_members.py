"""Finds out which of the test's ranks form a default group that is not the runner's own.

Only the store tells two such groups apart, so each member writes its rank in the group's store.
"""

import contextlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store

_KEY = "pytest_c10d/member/{}"


def sign(store: "Store", rank_in_group: int, rank: int) -> None:
    """Writes in the store which of the test's ranks is the group's member `rank_in_group`."""
    # A fake backend's store supports no operation.
    with contextlib.suppress(Exception):
        store.set(_KEY.format(rank_in_group), str(rank))


def read(store: "Store", size: int) -> tuple[int, ...]:
    """Returns the test's rank of each member of the group, in the group's order.

    The result is empty if some member has not signed yet, as can happen with a backend that does
    not wait for all members.
    """
    keys = [_KEY.format(rank) for rank in range(size)]
    try:
        return tuple(int(store.get(key)) for key in keys) if store.check(keys) else ()
    except Exception:
        return ()
