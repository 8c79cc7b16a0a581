"""Acts on a module once the program has imported it."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def when_imported(name: str, action: "Callable[[Any], object]") -> None:
    """Calls `action` with the named module once the program has imported it, or now if it has.

    Importing the module here would be too early, since the program may yet set environment
    variables that the module reads.
    """
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterLoading(name, action))


def come_first() -> None:
    """Moves the waiting hooks ahead of pytest's finder, which loads some modules by itself."""
    sys.meta_path.sort(key=lambda finder: not isinstance(finder, _AfterLoading))


class _AfterLoading:
    """An import finder that lets one module load as usual, and then calls an action with it."""

    def __init__(self, name: str, action: "Callable[[Any], object]") -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, *where: "Any") -> "Any":
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (one.find_spec(name, *where) for one in later if hasattr(one, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._load(load, module)
        return spec

    def _load(self, load: "Callable[[Any], None]", module: "Any") -> None:
        __tracebackhide__ = True
        load(module)
        # A reload comes here again, and so does each module that shares its loader.
        if self in sys.meta_path and module.__name__ == self._name:
            sys.meta_path.remove(self)
            self._action(module)
