"""Access to torch's own multi-process test classes, which are wholly private.

This module never imports those classes. It uses them only after a test has imported them.
"""

import sys
import types
from collections.abc import Callable
from typing import Any

import pytest

from . import patches

REPLACED = ("_start_processes", "_join_processes", "_check_return_codes", "join_or_run")
"""The methods that `replace_processes` puts out of use."""
CONTINUOUS_REPLACED = ("_spawn_processes", "_worker_loop", "_worker_run_main_wait")
"""The methods that `replace_workers` puts out of use."""
QUEUES = ("processes", "task_queues", "completion_queues")
"""The class's lists that `replace_workers` leaves empty."""


def module() -> Any:
    """Returns the module of torch's test classes, or None if no test has imported it."""
    return sys.modules.get("torch.testing._internal.common_distributed")


def replace_processes(test: Any, start: Callable[[Any], None], join: Callable[[Any], None]) -> None:
    """Replaces the methods with which one `MultiProcessTestCase` starts and joins its processes."""
    test._start_processes = start
    test._join_processes = join


def run_on_own_processes(test: Any, make_process: object, function: object) -> None:
    """Runs a test on torch's own processes, as if `replace_processes` had not been called."""
    __tracebackhide__ = True
    type(test)._start_processes(test, make_process)
    type(test)._join_processes(test, function)


def run(cls: Any, rank: int, name: str, file_name: str, fake_pg: bool) -> None:
    """Runs one rank of a `MultiProcessTestCase` test, as each of torch's own processes would."""
    __tracebackhide__ = True
    # The listener's thread only serves stack dumps, and would keep deadlocks from being proven.
    patches.replace(
        module().MultiProcessTestCase, "_event_listener", lambda _: staticmethod(nothing)
    )
    pipe = types.SimpleNamespace(send=nothing, close=nothing)
    cls._run(rank, name, file_name, pipe, fake_pg=fake_pg)


def replace_workers(cls: Any, start: Callable[[int], None]) -> Callable[[], None]:
    """Has a `MultiProcContinuousTest` call `start` instead of spawning its workers.

    Returns a function that undoes the change.
    """

    def spawn(size: int) -> None:
        # tearDownClass tries to remove the file that this attribute names.
        cls.rdvz_file = ""
        start(size)

    undo = pytest.MonkeyPatch()
    undo.setattr(cls, "_spawn_processes", staticmethod(spawn))
    undo.setattr(cls, "_processes_spawned", False, raising=False)
    for name in QUEUES:
        undo.setattr(cls, name, [], raising=False)
    return undo.undo


def join_group(cls: Any, rank: int, size: int, file: object) -> None:
    """Makes the process group of a `MultiProcContinuousTest` in this rank."""
    __tracebackhide__ = True
    cls.rank = rank
    cls.world_size = size
    cls._init_pg(rank, size, str(file))


def run_continuous(cls: Any, test_id: str) -> None:
    """Runs one test of a `MultiProcContinuousTest` in this rank."""
    __tracebackhide__ = True
    cls._run_test_given_id(test_id)


def nothing(*args: object) -> None:
    pass
