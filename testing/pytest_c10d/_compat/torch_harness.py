"""torch's own `MultiProcessTestCase`, all of which is private. Nothing here imports it."""

import sys
import types
from collections.abc import Callable
from typing import Any

REPLACED = ("_start_processes", "_join_processes", "_check_return_codes", "join_or_run")
"""The methods that `replace_processes` puts out of use."""


def module() -> Any:
    """None unless a test has imported it."""
    return sys.modules.get("torch.testing._internal.common_distributed")


def replace_processes(test: Any, start: Callable[[Any], None], join: Callable[[Any], None]) -> None:
    test._start_processes, test._join_processes = start, join


def run(cls: Any, rank: int, name: str, file_name: str, fake_pg: bool) -> None:
    """What each of its processes does."""
    __tracebackhide__ = True
    # Its thread only serves stack dumps, and would keep deadlocks from being proven.
    module().MultiProcessTestCase._event_listener = staticmethod(nothing)
    pipe = types.SimpleNamespace(send=nothing, close=nothing)
    cls._run(rank, name, file_name, pipe, fake_pg=fake_pg)


def nothing(*args: object) -> None:
    pass
