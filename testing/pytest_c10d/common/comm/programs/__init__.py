"""Programs of calls that every rank runs. The tests that `c10d-test fuzz` writes import these."""

from ..kit.call import Call
from .running import run
from .step import Step

__all__ = ["Call", "Step", "run"]
