import os
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from ..marks import marker
from ..marks.body import Body, CollectedTests
from ..protocol import values


class Caller(NamedTuple):
    """The process of the test that has asked for ranks, as things stand at that moment."""

    folder: str
    sys_path: tuple[str, ...]
    case_and_marks: bytes
    """The marks are those that bear on what a rank raises. Both may hold the user's code."""

    @classmethod
    def now(cls, case: marker.Case, marks: Sequence[pytest.Mark] = ()) -> "Caller":
        pickled = values.dumps((case, marks), "the backend or the xfail mark", "sent to the ranks")
        return cls(os.getcwd(), tuple(sys.path), pickled)


@dataclass(frozen=True)
class CallersBody(Body):
    """A body that no file holds. It runs in an item with no fixtures."""

    scope = "part of the call"
    caller: Caller

    def prepare(self, item: pytest.Item) -> Callable[[], None]:
        """The item's setup, which gives its call."""
        raise NotImplementedError

    def load(self, collected: CollectedTests) -> tuple[pytest.Item, marker.Case]:
        os.chdir(self.caller.folder)
        sys.path[:] = self.caller.sys_path
        case, marks = pickle.loads(self.caller.case_and_marks)
        item = _Item.from_parent(collected.session, name=self.test[1], callobj=_nothing)
        item.prepare = self.prepare
        item.own_markers += marks
        return item, case


class _Item(pytest.Function):
    """An item that no file holds."""

    prepare: Callable[[pytest.Item], Callable[[], None]]

    def setup(self) -> None:
        __tracebackhide__ = True
        self.obj = self.prepare(self)

    def runtest(self) -> None:
        __tracebackhide__ = True
        self.obj()


def _nothing() -> None:
    __tracebackhide__ = True
