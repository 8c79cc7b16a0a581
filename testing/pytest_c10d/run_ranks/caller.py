import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest

from .._compat import pytest_api
from ..marks import marker
from ..marks.body import Body, CollectedTests
from ..marks.identity import key_of
from ..protocol import values
from ..protocol.orders import Environment, TestKey


class Caller(NamedTuple):
    """The test that has asked for ranks, as things stand in its process at that moment."""

    test: TestKey
    folder: str
    sys_path: tuple[str, ...]
    variables: Environment
    case_and_marks: bytes
    """The marks are those that bear on what a rank raises. Both may hold the user's code."""

    @classmethod
    def of(
        cls, item: pytest.Item, case: marker.Case, variables: Environment, *, with_marks: bool
    ) -> "Caller":
        sent: list[tuple[str, Any, Any]] = []
        if with_marks:
            sent += ((mark.name, mark.args, {}) for mark in item.iter_markers("filterwarnings"))
        if with_marks and (xfail := pytest_api.evaluated_xfail(item)):
            # Whether a pass is unexpected depends on the rest of the test.
            sent.append(("xfail", (), {"reason": xfail.reason, "raises": xfail.raises}))
        what = "the backend or the xfail mark"
        pickled = values.dumps((case, sent), what, "sent to the ranks")
        return cls(key_of(item), os.getcwd(), tuple(sys.path), variables, pickled)


@dataclass(frozen=True)
class CallersBody(Body):
    """A body that no file holds. It runs in an item with no fixtures."""

    scope = "part of the call"
    caller: Caller

    @property
    def test(self) -> TestKey:  # type: ignore[override]
        return self.caller.test

    @property
    def variables(self) -> Environment:  # type: ignore[override]
        return self.caller.variables

    def prepare(self, item: pytest.Item) -> Callable[[], None]:
        """The item's setup, which gives its call."""
        raise NotImplementedError

    def load(self, collected: CollectedTests) -> tuple[pytest.Item, marker.Case]:
        os.chdir(self.caller.folder)
        sys.path[:] = self.caller.sys_path
        case, marks = pickle.loads(self.caller.case_and_marks)
        item = _Item.from_parent(collected.session, name=self.test[1], callobj=_nothing)
        item.prepare = self.prepare
        for name, args, keywords in marks:
            strictness = {"strict": False} if name == "xfail" else {}
            item.add_marker(getattr(pytest.mark, name).with_args(*args, **keywords, **strictness))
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
