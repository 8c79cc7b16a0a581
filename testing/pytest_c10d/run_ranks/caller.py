"""Lets a rank run a body that the calling test has sent, in place of a collected test."""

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
    """The state of the test's process at the moment when the test asks for ranks."""

    folder: str
    sys_path: tuple[str, ...]
    case_and_marks: bytes
    """The pickled case, and the marks that bear on what a rank raises.

    Both may hold the user's code, so a rank unpickles them only once it has the caller's
    `sys.path`.
    """

    @classmethod
    def now(cls, case: marker.Case, marks: Sequence[pytest.Mark] = ()) -> "Caller":
        """Returns this process's current folder and `sys.path`, with the case and the marks."""
        pickled = values.dumps((case, marks), "the backend or the xfail mark", "sent to the ranks")
        return cls(os.getcwd(), tuple(sys.path), pickled)


@dataclass(frozen=True)
class CallersBody(Body):
    """A body that the calling test sends, and that no file holds.

    It runs in a pytest item that has no fixtures.
    """

    scope = "part of the call"
    caller: Caller

    def prepare(self, item: pytest.Item) -> Callable[[], None]:
        """Runs as the item's setup, and returns the function to run as the item's call."""
        raise NotImplementedError

    def load(self, collected: CollectedTests) -> tuple[pytest.Item, marker.Case]:
        """Takes on the caller's folder and `sys.path`, and returns a new item with its case."""
        os.chdir(self.caller.folder)
        sys.path[:] = self.caller.sys_path
        case, marks = pickle.loads(self.caller.case_and_marks)
        item = _Item.from_parent(collected.session, name=self.test[1], callobj=_nothing)
        item.prepare = self.prepare
        item.own_markers += marks
        return item, case


class _Item(pytest.Function):
    """A pytest item that was not collected from a file, and gets its function during setup."""

    prepare: Callable[[pytest.Item], Callable[[], None]]

    def setup(self) -> None:
        __tracebackhide__ = True
        self.obj = self.prepare(self)

    def runtest(self) -> None:
        __tracebackhide__ = True
        self.obj()


def _nothing() -> None:
    __tracebackhide__ = True
