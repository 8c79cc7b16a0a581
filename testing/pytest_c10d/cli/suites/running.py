"""The suite that `c10d-test run` runs: one test, whose body launches the user's script."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_c10d import RunRanks


def test_script(run_ranks: "RunRanks", launch: Callable[[], None]) -> None:
    """The user's script passes.

    The test asks for `run_ranks` only so that the plugin knows that it starts ranks.
    """
    launch()
