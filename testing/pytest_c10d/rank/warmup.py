"""Imports and seeds that prepare a process to be a rank."""

import importlib
import inspect
import itertools
import os
import random
import sys
import warnings

from .._compat import patches, python_api
from ..protocol.reports import Imports
from ..protocol.template import is_torchs_own

# Importing torch's test helpers initialises CUDA and changes global settings.
_NEVER_PRELOADED = ("torch.testing._internal",)
_SET_BY_PYTEST = "PYTEST_CURRENT_TEST"

PLAIN_FILTERS = tuple(warnings.filters)
"""Python's own warning filters. A rank imports this module before pytest changes them."""
read_ahead: set[str] = set()
"""The variables that packages read as the template preloaded them."""
_environment: dict[str, str] = {}


def note_environment() -> None:
    """The template notes its variables once, for each rank to compare its own with."""
    _environment.clear()
    _environment.update(os.environ)


class ImportWatch:
    """Notes what a rank imports, and which variables it has changed by then."""

    def __init__(self) -> None:
        self._seen = len(sys.modules)
        self._changed: set[str] = set()

    def look(self) -> None:
        """Call it before teardown, which undoes changes."""
        if _environment and (read_ahead or len(sys.modules) != self._seen):
            self._changed.update(name for name, _ in os.environ.items() ^ _environment.items())

    def take(self, *, has_setup: bool) -> Imports | None:
        """The new imports. With a `setup`, only torch's own, lest they reach other backends."""
        new = []
        if len(sys.modules) != self._seen:
            new = list(itertools.islice(list(sys.modules), self._seen, None))
            self._seen = len(sys.modules)
        modules = tuple(
            name
            for name in new
            if is_torchs_own(name) or (not has_setup and _is_installed(sys.modules.get(name)))
            if not name.startswith(_NEVER_PRELOADED)
        )
        changed, self._changed = frozenset(self._changed - {_SET_BY_PYTEST}), set()
        return Imports(modules, changed) if modules or changed & read_ahead else None


def _is_installed(module: object) -> bool:
    """The user's own modules are left alone, since they may do anything as they load."""
    # Not by getattr, which lazy modules answer by importing.
    path = inspect.getattr_static(module, "__file__", None)
    return isinstance(path, str) and path.startswith(python_api.PACKAGE_FOLDERS)


def import_torch(*, traced: bool = False) -> None:
    for name in ("torch", "torch.distributed", "numpy.random"):
        importlib.import_module(name)
    if sys.modules["torch.distributed"].is_available():
        sampler = importlib.import_module("pytest_c10d.tracing.sampler")
        patches.keep_gloo_on_loopback()
        if traced:
            sampler.hooks.install()


def seed(value: int) -> None:
    torch = sys.modules["torch"]
    random.seed(value)
    sys.modules["numpy.random"].seed(value % 2**32)
    if torch.version.cuda or torch.version.hip or getattr(torch.version, "xpu", None):
        torch.manual_seed(value % 2**63)
    else:
        # torch.manual_seed formats a stack for each kind of device, which takes milliseconds.
        torch.default_generator.manual_seed(value % 2**63)
