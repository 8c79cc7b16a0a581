"""Programs, which are lists of calls that every rank runs.

The tests that `c10d-test fuzz` writes import `Call`, `Step` and `run` from here.
"""

from ..kit.call import Call
from .running import run
from .step import Step

__all__ = ["Call", "Step", "run"]
