import os
import pickle
import sys
import types
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest

from .._compat import pytest_api
from ..marks import marker
from ..marks.body import Body, CollectedTests
from ..marks.identity import key_of
from ..protocol import values
from ..protocol.orders import XDIST_VARIABLES, TestKey


def changed_variables(before: Mapping[str, str | None]) -> tuple[dict[str, str], tuple[str, ...]]:
    """The variables that have been set since, and those that a rank must remove."""
    changed = {name: text for name, text in os.environ.items() if before.get(name) != text}
    changed.pop("PYTEST_CURRENT_TEST", None)
    return changed, tuple(name for name in (*before, *XDIST_VARIABLES) if name not in os.environ)


class Caller(NamedTuple):
    """The test that has asked for ranks, as things stand in its process at that moment."""

    test: TestKey
    folder: str
    sys_path: tuple[str, ...]
    unset: tuple[str, ...]
    case_and_marks: bytes
    """The marks are those that bear on what a rank raises. Both may hold the user's code."""

    @classmethod
    def of(
        cls, item: pytest.Item, case: marker.Case, unset: tuple[str, ...], marks: Collection[str]
    ) -> "Caller":
        """`marks` are the names of those to send."""
        sent: list[tuple[str, Any, Any]]
        sent = [
            (m.name, m.args, {}) for m in item.iter_markers("filterwarnings") if m.name in marks
        ]
        if "xfail" in marks and (xfail := pytest_api.evaluated_xfail(item)):
            # Whether a pass is unexpected depends on the rest of the test.
            sent.append(("xfail", (), {"reason": xfail.reason, "raises": xfail.raises}))
        # A script's ranks would otherwise import the tests, with all that those do as they load.
        copied = () if "filterwarnings" in marks else _test_modules(item)
        what = "the backend or the xfail mark"
        pickled = values.dumps((case, sent), what, "sent to the ranks", copied=copied)
        return cls(key_of(item), os.getcwd(), tuple(sys.path), unset, pickled)


@dataclass(frozen=True)
class CallersBody(Body):
    """A body that no file holds. It runs in an item with no fixtures."""

    scope = "part of the call"
    caller: Caller

    @property
    def test(self) -> TestKey:  # type: ignore[override]
        return self.caller.test

    @property
    def unset(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.caller.unset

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


def _test_modules(item: pytest.Item) -> list[object]:
    plugins = item.config.pluginmanager.get_plugins()
    conftests = [
        one
        for one in plugins
        if isinstance(one, types.ModuleType) and one.__name__.endswith("conftest")
    ]
    return [*conftests, getattr(item, "module", None)]
