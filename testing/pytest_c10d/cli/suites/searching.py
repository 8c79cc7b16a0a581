"""What `c10d-test fuzz` runs: one test, in whose place the command does its search."""

from collections.abc import Callable
from typing import Any


def test_search(run_ranks: Any, search: Callable[[Any], None]) -> None:
    search(run_ranks)
