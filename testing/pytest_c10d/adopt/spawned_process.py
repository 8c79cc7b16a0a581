"""The rank's side of an adopted call of `torch.multiprocessing.start_processes`."""

import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from .._compat import multiprocessing_api
from ..rank import ending
from ..rank.control import service
from ..rank.group import world
from ..run_ranks.caller import CallersBody
from ..unpatched import Real


@dataclass(frozen=True)
class SpawnedProcesses(CallersBody):
    """The body of ranks that each act as one process of `start_processes`, from start to exit."""

    exits = "left to the test"
    is_a_program = True
    environment: dict[str, str]
    pickled: tuple[bytes, ...]

    def prepare(self, item: pytest.Item) -> Callable[[], None]:
        """Returns the function that runs this rank's pickled process, and then exits the rank."""
        current = world.current()
        rank = service.of(item.config)
        assert current is not None

        def live() -> None:
            __tracebackhide__ = True
            os.environ.clear()
            os.environ.update(self.environment)
            tempfile.tempdir = None
            try:
                code = multiprocessing_api.run_process(self.pickled[current.rank], rank.conclude)
            except Exception:
                traceback.print_exc()
                code = 1
            # A fork server's children end with os._exit, and run their exit handlers only from
            # Python 3.12.4 on.
            if not self.is_from_a_fork_server or sys.version_info >= (3, 12, 4):
                ending.wind_up()
            ending.save_coverage()
            rank.conclude()
            sys.stdout.flush()
            if self.is_from_a_fork_server:
                Real.exit(code)
            else:
                rank.exit_python(code)

        return live
