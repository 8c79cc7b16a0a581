"""The base class for ranked tests in `unittest` style."""

import unittest
from typing import Any

from ...marks.marker import RankedClass
from . import world as worlds


class MultiProcessTestCase(RankedClass, unittest.TestCase):
    """A `unittest.TestCase` whose test methods each run on several ranks.

    Two class attributes describe the ranks. `world_size` is their number, which is 2 by default.
    `backend` is a backend's name or a `Backend`. With a `backend`, the default group is ready
    before `setUp`. Without one, the test makes its own group, usually from a `FileStore` on
    `self.file_name`.

    `setUp` and `tearDown` run in each rank, and by default each test gets fresh processes. Only
    pytest can start the ranks: under any other runner, the tests fail with a message.
    """

    @property
    def world(self) -> worlds.World:
        """This rank's `World`, which is the value of the `world` fixture.

        It exists only while a rank runs the test. Elsewhere, reading it raises `AttributeError`.
        """
        world = worlds.current()
        if world is None:
            raise AttributeError("only a running rank has a world, a rank and a file_name")
        return world

    @property
    def rank(self) -> int:
        """This rank's number, from 0 to `world_size - 1`."""
        return self.world.rank

    @property
    def file_name(self) -> str:
        """The path of a file that does not exist yet, for the test's own `FileStore`.

        All ranks of the test get the same path. If the ranks are on several hosts, reading it skips
        the test; use `self.world.store` there.
        """
        if self.world.hosts > 1:
            self.skipTest("file_name needs all ranks on one host; use self.world.store")
        return str(self.world.shared_dir / "rendezvous")

    def run(self, result: unittest.TestResult | None = None) -> Any:
        """Runs the test as `unittest` does, if this process is a rank. Elsewhere the test fails."""
        if worlds.current() is None:
            # Failing in setUp also stops the body from running alone in this process.
            self.__dict__["setUp"] = self._refuse_to_run_alone
        return super().run(result)

    def debug(self) -> None:
        """Fails with a message, since `unittest` cannot start the ranks. Use `pytest --pdb`."""
        self._refuse_to_run_alone()

    def _refuse_to_run_alone(self) -> None:
        self.fail(
            f"{self.id()} needs its ranks, which only pytest with the pytest-c10d plugin starts: "
            "run it with `pytest`"
        )
