"""Runs, in a rank, the function that a test has given to `run_ranks`."""

import inspect
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import pytest

from ..early import writes
from ..errors import Misuse
from ..marks.body import RETURNED
from ..protocol import values
from ..rank.group import world
from .caller import CallersBody


@dataclass(frozen=True)
class FunctionCall(CallersBody):
    """The body that calls a function with the rank's `World` and the test's arguments."""

    pickled: bytes
    """The function and its arguments, pickled as one tuple."""

    def prepare(self, item: pytest.Item) -> Callable[[], None]:
        """Unpickles the function, and returns a call of it that keeps its value for the report."""
        __tracebackhide__ = True
        writes.watch()
        recording: AbstractContextManager[object] = nullcontext()
        if self.recording and (current := world.current()):
            from ..training.recorder import Recorder

            # The recorder starts before the unpickling, so that it knows the models among the
            # arguments.
            recording = Recorder(self.recording, current.rank, current.size).until_the_end()
        function, *args = pickle.loads(self.pickled)

        def call() -> None:
            __tracebackhide__ = True
            with recording:
                item.stash[RETURNED] = _pack(function(world.current(), *args))

        return call


def _pack(value: object) -> bytes:
    """Pickles the value that the function has returned, or fails the test if it cannot be sent."""
    if inspect.iscoroutine(value):
        value.close()
        pytest.fail("run_ranks takes no async function; wrap it in asyncio.run", pytrace=False)
    try:
        return values.dumps(value, "its value", "returned", on_cpu=True)
    except Misuse as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
