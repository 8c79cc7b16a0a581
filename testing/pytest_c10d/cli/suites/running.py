"""What `c10d-test run` runs: one test, in whose place the command launches its script."""

from collections.abc import Callable
from typing import Any


def test_script(run_ranks: Any, launch: Callable[[], None]) -> None:
    """It asks for `run_ranks` to be known as a test that starts ranks."""
    launch()
