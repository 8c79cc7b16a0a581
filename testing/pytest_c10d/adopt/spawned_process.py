import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import pytest

from .._compat import multiprocessing_api, pytest_api
from ..marks import marker
from ..marks.body import Catalogue
from ..protocol.orders import TestKey
from ..rank import service, world
from ..run_ranks import program
from ..run_ranks.errand import Errand
from ..unpatched import Real


@dataclass(frozen=True)
class SpawnedProcesses:
    """The body of ranks that each live the whole life of one of `start_processes`'s processes."""

    is_program: ClassVar[bool] = True
    errand: Errand
    environment: dict[str, str]
    pickled: tuple[bytes, ...]

    @property
    def test(self) -> TestKey:
        return self.errand.test

    def load(self, catalogue: Catalogue) -> tuple[pytest.Item, marker.Case]:
        return self.errand.begin(catalogue, self._prepare)

    def _prepare(self, item: pytest.Item) -> Callable[[], None]:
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
