"""A function of `run_ranks`, as a rank runs it."""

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
    """A function and its arguments."""

    pickled: bytes

    def prepare(self, item: pytest.Item) -> Callable[[], None]:
        __tracebackhide__ = True
        writes.watch()
        recording: AbstractContextManager[object] = nullcontext()
        if self.recording and (current := world.current()):
            from ..training.recorder import Recorder

            # First, so that it knows the models among the arguments.
            recording = Recorder(self.recording, current.rank, current.size).until_the_end()
        function, *args = pickle.loads(self.pickled)

        def call() -> None:
            __tracebackhide__ = True
            with recording:
                item.stash[RETURNED] = _pack(function(world.current(), *args))

        return call


def _pack(value: object) -> bytes:
    if inspect.iscoroutine(value):
        value.close()
        pytest.fail("run_ranks takes no async function; wrap it in asyncio.run", pytrace=False)
    try:
        return values.dumps(value, "its value", "returned", on_cpu=True)
    except Misuse as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
