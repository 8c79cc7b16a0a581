import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from .._compat import multiprocessing_api, pytest_api
from ..protocol.orders import BareSession
from ..rank import service, world
from ..run_ranks import program
from ..run_ranks.caller import CallersBody
from ..unpatched import Real


@dataclass(frozen=True)
class SpawnedProcesses(CallersBody):
    """The body of ranks that each live the whole life of one of `start_processes`'s processes."""

    exits = "left to the test"
    environment: dict[str, str]
    pickled: tuple[bytes, ...]
    session: BareSession | None = None

    def prepare(self, item: pytest.Item) -> Callable[[], None]:
        current, rank = world.current(), service.of(item.config)
        assert current is not None

        def live() -> None:
            __tracebackhide__ = True
            os.environ.clear()
            os.environ.update(self.environment)
            tempfile.tempdir = None
            pytest_api.stop_rewriting_asserts()
            with program.as_a_whole_process():
                try:
                    code = multiprocessing_api.run_process(
                        self.pickled[current.rank], rank.conclude
                    )
                except Exception:
                    traceback.print_exc()
                    code = 1
            rank.conclude()
            sys.stdout.flush()
            Real.exit(code)

        return live
