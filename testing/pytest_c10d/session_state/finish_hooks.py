"""The plugins that have a `pytest_sessionfinish`, and the variables that each one's code names."""

import collections
import contextlib
import functools
import inspect
import os
import queue
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from .._compat import pytest_api, syrupy_api
from .._compat.python_api import LIBRARY_FOLDERS
from .imprints import OURS, Imprint

# What pytest and xdist keep on the config, the session and the items.
_NOT_GATHERED = {"args", "items", "keywords", "workerinput", "workeroutput", "exitstatus"}
_NOT_GATHERED |= {"funcargs", "user_properties", "own_markers", "fixturenames", "testsfailed"}
_CONTAINERS = (list, set, dict, collections.deque, queue.Queue, queue.SimpleQueue)


class FinishHook:
    """One plugin's hook. It follows the code that the hook calls in its own package or project."""

    def __init__(self, session: pytest.Session, plugin: Any, hook: Any, *, installed: bool) -> None:
        self.plugin = plugin
        self.is_installed = installed
        self._session = session
        self._names: set[str] = set()
        self._owners: dict[str, object] = {"config": session.config, "session": session}
        """The modules, classes, objects and cells in which those names are looked up."""
        self._keys: dict[str, pytest.StashKey[Any]] = {}
        self._learnt: set[object] = set()
        self.name = self._name_of(plugin if inspect.ismodule(plugin) else type(plugin))
        self._follow(self.name, hook)

    def variables(self, item: pytest.Item | None = None) -> dict[str, object]:
        """Gives their values by their places. Those of `item` count if the hook looks at items."""
        extent = None
        while extent != (extent := (len(self._names), len(self._owners), len(self._keys))):
            owners = self._owners | ({"item": item} if item and "items" in self._names else {})
            found = {
                f"{label} > {name}": value
                for label, owner in owners.items()
                for name, value in self._named_in(owner)
            }
            data = {place: value for place, value in found.items() if self._follow(place, value)}
        return data

    def imprints(self, item: pytest.Item | None = None) -> dict[str, Imprint]:
        return {place: Imprint(value) for place, value in self.variables(item).items()}

    def may_be_filled(self) -> bool:
        """Tells whether it reads what tests could fill, and does not only end such as a server."""
        return any(
            isinstance(value, _CONTAINERS) or (isinstance(value, int | float) and not value)
            for place, value in self.variables().items()
        )

    def _named_in(self, owner: Any) -> Iterator[tuple[str, object]]:
        if isinstance(owner, types.CellType):
            with contextlib.suppress(ValueError):
                yield "value", owner.cell_contents
            return
        own: Mapping[str, object] = getattr(owner, "__dict__", {})
        is_pytests = isinstance(owner, pytest.Config | pytest.Session | pytest.Item)
        for name in sorted(
            self._names.intersection(own) - (_NOT_GATHERED if is_pytests else set())
        ):
            yield name, own[name]
        for name, key in list(self._keys.items()) if is_pytests else ():
            if key in owner.stash:
                yield f"stash > {name}", owner.stash[key]

    def _follow(self, place: str, value: Any) -> bool:
        """Learns what more the value leads to, and tells whether it is data."""
        kind = type(value)
        if issubclass(kind, pytest.StashKey):
            self._keys[place.rpartition(" > ")[2]] = value
        elif issubclass(kind, types.MethodType):
            self._follow(place, value.__func__)
            return self._follow(place, value.__self__) or issubclass(kind, types.ModuleType)
        elif issubclass(kind, property | functools.cached_property | classmethod | staticmethod):
            self._learn(
                next(getattr(value, n) for n in ("fget", "func", "__func__") if hasattr(value, n))
            )
        elif issubclass(kind, types.FunctionType):
            self._learn(value)
        elif issubclass(kind, types.ModuleType | type):
            for one in filter(self._is_own, getattr(value, "__mro__", [value])):
                self._owners.setdefault(self._name_of(one), one)
        else:
            if self._is_own(kind) and not any(value is one for one in self._owners.values()):
                self._owners[place] = value
                self._follow(place, kind)
            return True
        return False

    def _learn(self, wrapped: Any) -> None:
        function = inspect.unwrap(wrapped)
        if not inspect.isfunction(function) or function in self._learnt:
            return
        self._learnt.add(function)
        # Each conftest.py outside a package takes that name from the one before.
        plugins = self._session.config.pluginmanager.get_plugins()
        same = (one for one in plugins if getattr(one, "__dict__", None) is function.__globals__)
        module: Any = next(same, sys.modules.get(function.__module__ or ""))
        if module and self._is_own(module):
            self._names.update(_names_in(function.__code__))
            self._owners[self._name_of(module)] = module
            for name, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            ):
                self._owners[f"{function.__qualname__}.{name}"] = cell

    def _is_own(self, thing: type | types.ModuleType) -> bool:
        """Tells whether it is of an installed plugin's package, or else of the user's project."""
        if self.is_installed or _package(thing) in OURS:
            return _package(thing) == _package(self.plugin)
        module = thing if inspect.ismodule(thing) else sys.modules.get(thing.__module__)
        path = getattr(module, "__file__", None)
        return thing is self.plugin or bool(path and not path.startswith(LIBRARY_FOLDERS))

    def _name_of(self, thing: type | types.ModuleType) -> str:
        if isinstance(thing, type):
            return f"{thing.__module__}.{thing.__qualname__}"
        if not thing.__name__.endswith("conftest"):
            return thing.__name__
        return str(thing.__file__).removeprefix(f"{self._session.config.rootpath}{os.sep}")


def of(session: pytest.Session) -> list[FinishHook]:
    """Gives the hooks of the plugins that do not hand their state over by themselves."""
    config = session.config
    left_alone = {*OURS, *map(_package, listeners(config)), *syrupy_api.packages(config)}
    installed = _installed(config)
    return [
        FinishHook(session, one.plugin, one.function, installed=_package(one.plugin) in installed)
        for one in config.hook.pytest_sessionfinish.get_hookimpls()
        if _package(one.plugin) not in left_alone
    ]


def listeners(config: pytest.Config) -> list[object]:
    """Gives the plugins that are to hear of each rank's end, as of the end of an xdist worker."""
    hook = getattr(config.hook, "pytest_testnodedown", None)
    # Coverage and snapshots must outlast a rank that is lost, so they come by ways of their own.
    others = {*OURS, "pytest_cov", *syrupy_api.packages(config)}
    plugins = (one.plugin for one in hook.get_hookimpls()) if hook else ()
    return [plugin for plugin in plugins if _package(plugin) not in others]


def leave_the_end_to_others(
    config: pytest.Config, hooks: list[FinishHook], *, hands_over: bool = False
) -> None:
    """Drops hooks in a process that has seen only a part of the run, and writes no report.

    The project's own hooks still run there, unless they read what tests may fill. With
    `hands_over`, so do those of the `listeners`, which fill `config.workeroutput`.
    """
    listening = set(map(_package, listeners(config)))
    foreign = {*OURS, *_installed(config), *listening} - (listening if hands_over else set())
    blind = [one.plugin for one in hooks if one.is_installed or one.may_be_filled()]
    pytest_api.drop_session_end(
        config, lambda plugin: _package(plugin) in foreign or any(plugin is one for one in blind)
    )
    pytest_api.drop_coverage_report(config)


def _installed(config: pytest.Config) -> set[str]:
    return {_package(module) for module, _ in config.pluginmanager.list_plugin_distinfo()}


def _package(thing: object) -> str:
    name = thing.__name__ if inspect.ismodule(thing) else str(thing.__module__)
    # A conftest.py may lie inside a package that also has an installed plugin.
    return name if name.endswith("conftest") else name.partition(".")[0]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            # It may be for getattr.
            yield constant
