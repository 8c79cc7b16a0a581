"""The files by which pytest and the processes that it watches know of each other, as JSON."""

from typing import NamedTuple

from .rules import Rule

VARIABLE = "PYTEST_C10D_WATCH"
"""Names the folder that these files are in."""
SETTINGS = "settings"
ARRIVAL = ".arrival"
TRACE = ".trace"
RAISED = ".raised"
"""Beside a trace: the traceback with which the process, or its pool's last task, has ended."""


class Settings(NamedTuple):
    """What pytest asks of the processes below it."""

    pytest_pid: int
    rules: list[Rule]


class Arrival(NamedTuple):
    """A process has made a default group. Its trace has the same stem as this file."""

    time: float
    token: str
    """Equal for all that have met in one store."""
    rank: int
    size: int
    pid: int
    has_nccl_rules: bool
