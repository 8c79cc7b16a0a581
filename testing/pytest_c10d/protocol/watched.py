"""The JSON files through which pytest and the processes that it watches learn of each other."""

from typing import NamedTuple

from .rules import Rule

VARIABLE = "PYTEST_C10D_WATCH"
"""The environment variable that names the folder of these files."""
SETTINGS = "settings"
ARRIVAL = ".arrival"
TRACE = ".trace"
RAISED = ".raised"
"""The suffix of a file that lies beside a trace, and holds a traceback.

The traceback is that with which the process, or its last task in a pool, has ended.
"""


class Settings(NamedTuple):
    """What pytest asks of the processes below it."""

    pytest_pid: int
    rules: list[Rule]


class Arrival(NamedTuple):
    """The record that a process has made a default group.

    Its trace has the same stem as this record's file.
    """

    time: float
    token: str
    """A value that is equal for all processes that have met in one store."""
    rank: int
    size: int
    pid: int
    has_nccl_rules: bool
