"""Ranked tests in `unittest` style."""

import unittest
from typing import Any

from ...marks.marker import RankedClass
from . import world as worlds


class MultiProcessTestCase(RankedClass, unittest.TestCase):
    """Each test method runs on `world_size` ranks, with `setUp` and `tearDown` in each.

    With a `backend`, the default group is ready before `setUp`. Without one, the test makes
    its own, usually from a `FileStore` on `file_name`.
    """

    @property
    def world(self) -> worlds.World:
        world = worlds.current()
        if world is None:
            raise AttributeError("only a running rank has a world, a rank and a file_name")
        return world

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def file_name(self) -> str:
        """A path that all ranks share and nothing has used."""
        if self.world.hosts > 1:
            self.skipTest("file_name needs all ranks on one host; use self.world.store")
        return str(self.world.shared_dir / "rendezvous")

    def run(self, result: unittest.TestResult | None = None) -> Any:
        if worlds.current() is None:
            # Failing in setUp also stops the body from running alone in this process.
            self.__dict__["setUp"] = self._refuse_to_run_alone
        return super().run(result)

    def debug(self) -> None:
        self._refuse_to_run_alone()

    def _refuse_to_run_alone(self) -> None:
        self.fail(
            f"{self.id()} needs its ranks, which only pytest with the pytest-c10d plugin starts: "
            "run it with `pytest`"
        )
