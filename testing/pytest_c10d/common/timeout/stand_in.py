"""A child process that takes a rank's place in a group, so that a watchdog ends only the child."""

import contextlib
import dataclasses
import multiprocessing
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import pytest

from ... import World
from ...marks.gates import Blocked
from .. import pickling

Part = Callable[[World, "Connection[Any, Any]"], None]


@dataclasses.dataclass(frozen=True)
class _Failed:
    """The message that tells a rank that its child has failed."""

    text: str
    is_a_hang: bool = False


@dataclasses.dataclass(frozen=True)
class StandIn:
    """A rank's handle on the child process that takes its place."""

    process: BaseProcess
    pipe: "Connection[Any, Any]"

    def receive(self) -> Any:
        """Returns the child's next message.

        Raises EOFError if the child has died, and fails the test if the child has failed.
        """
        __tracebackhide__ = True
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            raise EOFError(f"the process ended with status {self.process.exitcode}") from None
        if isinstance(message, _Failed):
            kind = Blocked if message.is_a_hang else pytest.fail.Exception
            raise kind(message.text, pytrace=False)
        return message


@contextlib.contextmanager
def stand_in(world: World, part: Part) -> Iterator[StandIn]:
    """Runs `part` in a child process, and kills the child when the block ends.

    This rank must not have a group.
    """
    # A copy of the world has not opened the store yet. Without `_depart`, the child cannot report
    # to the controller in this rank's name.
    copy = dataclasses.replace(world, _depart=None)
    role = (copy, part) if _can_fork(world) else pickling.dumps(copy, part)
    context: Any = multiprocessing.get_context("fork" if _can_fork(world) else "spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_play, args=(role, theirs), daemon=True)
    with warnings.catch_warnings():
        # The other thread is faulthandler's timer, which the child never uses.
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        process.start()
    theirs.close()
    try:
        yield StandIn(process, ours)
    finally:
        process.kill()
        process.join()
        ours.close()


def _can_fork(world: World) -> bool:
    return sys.platform == "linux" and world.device.type == "cpu"


def _play(role: tuple[World, Part] | bytes, pipe: "Connection[Any, Any]") -> None:
    try:
        world, part = pickling.loads(role) if isinstance(role, bytes) else role
        part(world, pipe)
    except pytest.fail.Exception as failure:
        pipe.send(_Failed(str(failure), isinstance(failure, Blocked)))
    except Exception:
        pipe.send(_Failed(f"this rank's child process raised:\n{traceback.format_exc()}"))
    # The child waits for its rank to end it, since the peers would notice if it left sooner.
    with contextlib.suppress(EOFError):
        pipe.recv()
