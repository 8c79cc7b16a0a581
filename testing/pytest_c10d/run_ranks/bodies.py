"""A function of `run_ranks`, as a rank runs it."""

import inspect
import pickle
from collections.abc import Callable
from dataclasses import dataclass

import pytest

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
        function, *args = pickle.loads(self.pickled)
        if self.recording and (current := world.current()):
            from ..training import recorder

            recorder.start(self.recording, current.rank)

        def call() -> None:
            __tracebackhide__ = True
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
