"""The imports that prepare a process to be a rank, and those that a template learns from it."""

import importlib
import inspect
import itertools
import os
import sys
import warnings

from .._compat import patches, python_api
from ..protocol.reports import Imports
from ..protocol.template import is_torchs_own
from . import preloaded

# Importing torch's test helpers initialises CUDA and changes global settings.
_NEVER_PRELOADED = ("torch.testing._internal",)
# This package too, since a body that a rank unpickles imports much of it.
_INSTALLED = (*python_api.PACKAGE_FOLDERS, python_api.OUR_FOLDER)
_SET_BY_PYTEST = "PYTEST_CURRENT_TEST"

PLAIN_FILTERS = tuple(warnings.filters)
"""Python's own warning filters. A rank imports this module before pytest changes them."""


class ImportWatch:
    """Notes what a rank imports, and which variables it has changed by then."""

    def __init__(self) -> None:
        self._seen = len(sys.modules)
        self._changed: set[str] = set()

    def look(self) -> None:
        """Call it before teardown, which undoes changes."""
        if preloaded.environment and len(sys.modules) != self._seen:
            self._changed.update(
                name for name, _ in os.environ.items() ^ preloaded.environment.items()
            )

    def take(self, *, has_setup: bool) -> Imports | None:
        """The new imports. With a `setup`, only torch's own, lest they reach other backends."""
        new = []
        if len(sys.modules) != self._seen:
            new = list(itertools.islice(list(sys.modules), self._seen, None))
            self._seen = len(sys.modules)
        modules = tuple(
            name
            for name in new
            if name not in preloaded.known and not name.startswith(_NEVER_PRELOADED)
            if is_torchs_own(name) or (not has_setup and _is_installed(sys.modules.get(name)))
        )
        changed, self._changed = frozenset(self._changed - {_SET_BY_PYTEST}), set()
        too_late = frozenset(preloaded.too_late)
        return Imports(modules, changed, too_late) if modules or too_late else None


def _is_installed(module: object) -> bool:
    """The user's own modules are left alone, since they may do anything as they load."""
    # Not by getattr, which lazy modules answer by importing.
    path = inspect.getattr_static(module, "__file__", None)
    return isinstance(path, str) and path.startswith(_INSTALLED)


def import_torch(*, traced: bool = False) -> None:
    for name in ("torch", "torch.distributed", "numpy.random"):
        importlib.import_module(name)
    if sys.modules["torch.distributed"].is_available():
        sampler = importlib.import_module("pytest_c10d.tracing.sampler")
        patches.keep_gloo_on_loopback()
        if traced:
            sampler.hooks.install()
