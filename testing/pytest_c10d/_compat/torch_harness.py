"""torch's own test classes, all of which is private. Nothing here imports them."""

import sys
import types
from collections.abc import Callable
from typing import Any

import pytest

from . import patches

REPLACED = ("_start_processes", "_join_processes", "_check_return_codes", "join_or_run")
"""The methods that `replace_processes` puts out of use."""
CONTINUOUS_REPLACED = ("_spawn_processes", "_worker_loop", "_worker_run_main_wait")
QUEUES = ("processes", "task_queues", "completion_queues")
"""What `replace_workers` leaves empty."""


def module() -> Any:
    """None unless a test has imported it."""
    return sys.modules.get("torch.testing._internal.common_distributed")


def replace_processes(test: Any, start: Callable[[Any], None], join: Callable[[Any], None]) -> None:
    test._start_processes, test._join_processes = start, join


def run_on_own_processes(test: Any, make_process: object, function: object) -> None:
    """Does what the two methods would have, had they not been replaced."""
    __tracebackhide__ = True
    type(test)._start_processes(test, make_process)
    type(test)._join_processes(test, function)


def run(cls: Any, rank: int, name: str, file_name: str, fake_pg: bool) -> None:
    """What each of its processes does."""
    __tracebackhide__ = True
    # Its thread only serves stack dumps, and would keep deadlocks from being proven.
    patches.replace(
        module().MultiProcessTestCase, "_event_listener", lambda _: staticmethod(nothing)
    )
    pipe = types.SimpleNamespace(send=nothing, close=nothing)
    cls._run(rank, name, file_name, pipe, fake_pg=fake_pg)


def replace_workers(cls: Any, start: Callable[[int], None]) -> Callable[[], None]:
    """For a `MultiProcContinuousTest`. Gives what undoes it."""

    def spawn(size: int) -> None:
        # tearDownClass removes the file, if it can.
        cls.rdvz_file = ""
        start(size)

    undo = pytest.MonkeyPatch()
    undo.setattr(cls, "_spawn_processes", staticmethod(spawn))
    undo.setattr(cls, "_processes_spawned", False, raising=False)
    for name in QUEUES:
        undo.setattr(cls, name, [], raising=False)
    return undo.undo


def join_group(cls: Any, rank: int, size: int, file: object) -> None:
    __tracebackhide__ = True
    cls.rank, cls.world_size = rank, size
    cls._init_pg(rank, size, str(file))


def run_continuous(cls: Any, test_id: str) -> None:
    __tracebackhide__ = True
    cls._run_test_given_id(test_id)


def nothing(*args: object) -> None:
    pass
