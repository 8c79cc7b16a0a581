"""Hides the modules that a template has preloaded, until a rank imports them.

So a rank has only the modules that it has imported, whichever tests ran before it. An import of a
hidden module takes no time. It brings back all that the real import would have loaded.
"""

import atexit
import builtins
import contextlib
import importlib.machinery
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from .._compat import python_api
from ..protocol.template import is_torchs_own, reads_of
from . import inherited, variables


@dataclass(slots=True)
class _Preloaded:
    """One module, and what loading it has done."""

    module: Any = None
    needs: set[str] = field(default_factory=set)
    parent: dict[str, Any] | None = None
    """The names of its package, if it is among them."""
    read: set[str] = field(default_factory=set)
    written: dict[str, str] = field(default_factory=dict)
    exit_handlers: list[Callable[[], object]] = field(default_factory=list)


known: dict[str, _Preloaded] = {}
too_late: set[str] = set()
"""The variables that this rank has set for a part of torch which had read them already."""
environment: dict[str, str] = {}
"""The template's, and what the modules that are no longer hidden have added."""
_hidden: set[str] = set()


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """In the template, around its imports. The new modules are hidden afterwards."""
    _show(set(_hidden))
    before, loading = set(sys.modules), [_Preloaded()]

    def load(original: Any, name: str, *more: Any) -> Any:
        loading[-1].needs.add(name)
        if name in sys.modules:
            return original(name, *more)
        count = len(sys.modules)
        loading.append(known.setdefault(name, _Preloaded()))
        try:
            return original(name, *more)
        finally:
            # Some entries are made by hand, or by C++.
            new = itertools.islice(reversed(sys.modules), max(len(sys.modules) - count, 0))
            loading.pop().needs.update(one for one in new if one not in known)

    def statement(original: Any, name: str, *args: Any, **keywords: Any) -> Any:
        module = original(name, *args, **keywords)
        given = dict(zip(("globals", "locals", "fromlist"), args, strict=False)) | keywords
        if names := given.get("fromlist"):
            name = module.__name__
            names = vars(module).get("__all__", ()) if "*" in names else names
        loading[-1].needs.update((name, *(f"{name}.{one}" for one in names or ())))
        return module

    def write(original: Any, environ: Any, name: str, text: str) -> None:
        original(environ, name, text)
        loading[-1].written[name] = text

    def register(_: Any, handler: Any, /, *args: Any, **keywords: Any) -> Any:
        loading[-1].exit_handlers.append(lambda: handler(*args, **keywords))
        return handler

    with contextlib.ExitStack() as stack:
        stack.enter_context(variables.watching(lambda name, _: loading[-1].read.add(name)))
        for owner, name, watcher in (
            (*python_api.LOADING, load),
            (builtins, "__import__", statement),
            (type(os.environ), "__setitem__", write),
            (atexit, "register", register),
        ):
            stack.enter_context(variables.replacing(owner, name, _meanwhile(watcher, stack)))
        yield
    for name in sys.modules.keys() - before:
        known.setdefault(name, _Preloaded()).module = sys.modules[name]
    for name in known.keys() - sys.modules.keys():
        del known[name]
    _hide()


def _meanwhile(watcher: Any, stack: contextlib.ExitStack) -> Callable[[Any], Any]:
    """A module may keep the stand-in, which must then be the original again."""
    is_over: list[bool] = []
    stack.callback(is_over.append, True)
    return lambda own: lambda *a, **k: own(*a, **k) if is_over else watcher(own, *a, **k)


def _hide() -> None:
    visible: set[str] = set()
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType and hasattr(type(module), "__getattr__"):
            # A lazy module gives out what it has fetched before, with no import.
            fetched = (
                one for one in getattr(module, "__dict__", {}).values() if isinstance(one, type)
            )
            (known[name].needs if name in known else visible).update(
                one.__module__ for one in fetched
            )
    for name, entry in known.items():
        package, _, own_name = name.rpartition(".")
        entry.needs = {*entry.needs, package} & known.keys()
        names = getattr(sys.modules.get(package), "__dict__", {})
        entry.parent = names if own_name in names and names[own_name] is entry.module else None
        variables.apply(tuple((one, environment.get(one)) for one in entry.written))
    _hidden.update(known)
    _hidden.difference_update(_with_needs(visible))
    for name in _hidden:
        del sys.modules[name]
        if parent := known[name].parent:
            del parent[name.rpartition(".")[2]]
    if _hidden and _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _with_needs(names: Iterable[str]) -> set[str]:
    """As far as they are hidden."""
    found = new = _hidden.intersection(names)
    while new:
        new = _hidden.intersection(set().union(*(known[name].needs for name in new))) - found
        found |= new
    return found


def _show(names: set[str]) -> None:
    _hidden.difference_update(names)
    for name in names:
        entry = known[name]
        sys.modules[name] = entry.module
        if entry.parent is not None:
            entry.parent.setdefault(name.rpartition(".")[2], entry.module)


def _is_outdated(name: str) -> bool:
    """If the rank has set what a package read, that and all which need it load afresh."""
    changed = {one for one, _ in os.environ.items() ^ environment.items()} - {"PYTEST_CURRENT_TEST"}
    due, packages = _with_needs([name]) if changed else set(), set()
    for one in due:
        if is_torchs_own(one):
            # torch cannot load twice.
            too_late.update(known[one].read & changed)
        elif reads_of(changed, known[one].read):
            packages.add(one.partition(".")[0])
    dropped = {one for one in _hidden if one.partition(".")[0] in packages}
    while dropped:
        _hidden.difference_update(one for one in dropped if not _is_native(one))
        dropped = {
            one
            for one in _hidden - dropped
            if known[one].needs & dropped and not (is_torchs_own(one) or _is_native(one))
        }
    return name not in _hidden


def _is_native(name: str) -> bool:
    return isinstance(_attribute(name, "__loader__"), importlib.machinery.ExtensionFileLoader)


def _attribute(name: str, attribute: str) -> Any:
    # Not by getattr, which lazy modules answer by importing.
    return getattr(known[name].module, "__dict__", {}).get(attribute)


class _Finder:
    """The finder and the loader of hidden modules."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in _hidden or not python_api.is_importing(sys._getframe()):
            return None
        first = None if "." in name else importlib.machinery.PathFinder.find_spec(name)
        if first and first.origin not in (None, _attribute(name, "__file__")):
            # A namesake comes first on this rank's path.
            _hidden.difference_update([one for one in _hidden if one.partition(".")[0] == name])
            return None
        return None if _is_outdated(name) else importlib.util.spec_from_loader(name, cls)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: object) -> None:
        return None

    @staticmethod
    def exec_module(stand_in: ModuleType) -> None:
        _show(names := _with_needs([stand_in.__name__]))
        for entry in map(known.__getitem__, names):
            for name, text in entry.written.items():
                environment.setdefault(name, text)
                os.environ.setdefault(name, text)
            for handler in entry.exit_handlers:
                atexit.register(inherited.call_guarded, handler)
