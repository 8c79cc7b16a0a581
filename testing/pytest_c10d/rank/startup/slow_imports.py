"""Finds the installed modules that a fresh rank is slow to import, which `c10d_preload` helps."""

import os
import sys
import weakref
from pathlib import Path

from ..._compat import python_api
from ...unpatched import Real

_SLOW_SECONDS = 0.3


class SlowImports:
    """An import finder that only times each import.

    It finds no module itself, and so adds no frame to the stack while a module loads.
    """

    def __init__(self, root: Path) -> None:
        self._project = os.path.join(root, "")
        self.found: dict[str, float] = {}
        """The outermost slow modules, each with the time at which it began to load."""

    def find_spec(self, name: str, *_: object) -> None:
        if lock := python_api.import_lock(name):
            weakref.finalize(lock, self._end, name, Real.monotonic()).atexit = False

    def _end(self, name: str, began: float) -> None:
        """Notes a module whose import has just ended, if it was slow and is not the project's."""
        if Real.monotonic() - began < _SLOW_SECONDS or name.startswith("pytest_c10d"):
            return
        # Asking for the attribute itself would make a lazy module import more.
        path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        is_installed = path and path.startswith(python_api.PACKAGE_FOLDERS)
        is_a_test = name.rpartition(".")[2].startswith(("test_", "conftest"))
        if is_installed or (path and not path.startswith(self._project) and not is_a_test):
            self.found = {one: at for one, at in self.found.items() if at < began} | {name: began}
