"""The suite that `c10d-test fuzz` runs: one test, whose body does the search."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_c10d import RunRanks


def test_search(run_ranks: "RunRanks", search: Callable[["RunRanks"], None]) -> None:
    search(run_ranks)
