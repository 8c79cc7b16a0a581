import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Importing it now would be too early for a conftest that sets variables for it."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterLoading(name, action))


def come_first() -> None:
    """pytest has put its finder in front, which keeps the modules that it rewrites to itself."""
    for finder in [one for one in sys.meta_path if isinstance(one, _AfterLoading)][::-1]:
        sys.meta_path.remove(finder)
        when_imported(finder.name, finder.action)


class _AfterLoading:
    """A finder that has one module loaded as usual, and then acts on it."""

    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self.name, self.action, self._is_finding = name, action, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self.name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec:
            spec.loader.exec_module = functools.partial(self._load, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]

    def _load(self, load: Callable[[Any], None], module: Any) -> None:
        __tracebackhide__ = True
        load(module)
        # A reload comes here again, and so does each module that shares its loader.
        if self in sys.meta_path and module.__name__ == self.name:
            sys.meta_path.remove(self)
            self.action(module)
