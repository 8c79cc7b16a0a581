import os
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pytest

from .._compat import pytest_api
from ..marks import marker
from ..marks.body import Catalogue
from ..marks.identity import key_of
from ..protocol import values
from ..protocol.orders import XDIST_VARIABLES, TestKey


@dataclass(frozen=True)
class Errand:
    """What a rank needs to know of the test that calls for it, as things stand at that call."""

    test: TestKey
    folder: str
    sys_path: tuple[str, ...]
    unset: tuple[str, ...]
    terms: bytes
    """The case, and the marks that bear on what a rank raises. They may hold the user's code."""

    @classmethod
    def of(
        cls,
        item: pytest.Item,
        case: marker.Case,
        before: Mapping[str, str],
        *,
        with_marks: bool = True,
    ) -> tuple["Errand", dict[str, str]]:
        """Also gives the variables that have been set since `before`."""
        marks: list[tuple[str, Any, Any]]
        marks = [(m.name, m.args, {}) for m in item.iter_markers("filterwarnings")]
        if xfail := pytest_api.evaluated_xfail(item):
            # Whether a pass is unexpected depends on the rest of the test.
            marks.append(("xfail", (), {"reason": xfail.reason, "raises": xfail.raises}))
        terms = values.dumps(
            (case, marks if with_marks else []),
            "the backend or the xfail mark",
            "sent to the ranks",
        )
        unset = tuple(name for name in (*before, *XDIST_VARIABLES) if name not in os.environ)
        changed = {name: text for name, text in os.environ.items() if before.get(name) != text}
        changed.pop("PYTEST_CURRENT_TEST", None)
        return cls(key_of(item), os.getcwd(), tuple(sys.path), unset, terms), changed

    def begin(
        self, catalogue: Catalogue, prepare: Callable[[pytest.Item], Callable[[], None]]
    ) -> tuple[pytest.Item, marker.Case]:
        """In the rank: an item with no fixtures. Its setup is `prepare`, which gives its call."""
        os.chdir(self.folder)
        sys.path[:] = self.sys_path
        for name in self.unset:
            os.environ.pop(name, None)
        case, marks = pickle.loads(self.terms)
        item = _Call.from_parent(catalogue.session, name=self.test[1], callobj=_nothing)
        item.prepare = prepare
        for name, args, keywords in marks:
            strictness = {"strict": False} if name == "xfail" else {}
            item.add_marker(getattr(pytest.mark, name).with_args(*args, **keywords, **strictness))
        return item, case


class _Call(pytest.Function):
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
