"""Finds the plugins' `pytest_sessionfinish` hooks, and the variables that their code names."""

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

# pytest and xdist keep these attributes on the config, the session and the items.
_NOT_GATHERED = {
    "args",
    "items",
    "keywords",
    "workerinput",
    "workeroutput",
    "exitstatus",
    "funcargs",
    "user_properties",
    "own_markers",
    "fixturenames",
    "testsfailed",
}
_CONTAINERS = (list, set, dict, collections.deque, queue.Queue, queue.SimpleQueue)


class FinishHook:
    """One plugin's `pytest_sessionfinish` hook, and the variables that the hook may read.

    The variables are found by following the code that the hook calls, as far as that code is in the
    plugin's own package or in the user's project.
    """

    def __init__(self, session: pytest.Session, plugin: Any, hook: Any, *, installed: bool) -> None:
        self.plugin = plugin
        self.is_installed = installed
        self._session = session
        self._names: set[str] = set()
        """The names and strings that occur in the code that has been followed."""
        self._owners: dict[str, object] = {"config": session.config, "session": session}
        """The modules, classes, objects and closure cells in which those names are looked up."""
        self._keys: dict[str, pytest.StashKey[Any]] = {}
        self._learnt: set[object] = set()
        self.name = self._name_of(plugin if inspect.ismodule(plugin) else type(plugin))
        self._follow(self.name, hook)

    def variables(self, item: pytest.Item | None = None) -> dict[str, object]:
        """Returns the values of the variables that the hook may read, by place ("owner > name").

        The variables on `item` are included if the hook looks at the session's items.
        """
        # A value may lead to more code and more owners, so the search repeats until none is new.
        while True:
            extent = self._extent()
            owners = self._owners | ({"item": item} if item and "items" in self._names else {})
            found = {
                f"{label} > {name}": value
                for label, owner in owners.items()
                for name, value in self._named_in(owner)
            }
            data = {place: value for place, value in found.items() if self._follow(place, value)}
            if self._extent() == extent:
                return data

    def imprints(self, item: pytest.Item | None = None) -> dict[str, Imprint]:
        """Returns an imprint of each of the hook's variables, by place."""
        return {place: Imprint(value) for place, value in self.variables(item).items()}

    def may_be_filled(self) -> bool:
        """Tells whether the hook reads something that tests could fill: a container, or a zero.

        A hook that only ends something, such as a server, reads no such variable.
        """
        return any(
            isinstance(value, _CONTAINERS) or (isinstance(value, int | float) and not value)
            for place, value in self.variables().items()
        )

    def _extent(self) -> tuple[int, int, int]:
        """Returns how many names, owners and stash keys have been found so far."""
        return len(self._names), len(self._owners), len(self._keys)

    def _named_in(self, owner: Any) -> Iterator[tuple[str, object]]:
        """Yields the name and value of each of the owner's variables that the hook's code names."""
        if isinstance(owner, types.CellType):
            with contextlib.suppress(ValueError):
                yield "value", owner.cell_contents
            return
        own: Mapping[str, object] = getattr(owner, "__dict__", {})
        is_pytests = isinstance(owner, pytest.Config | pytest.Session | pytest.Item)
        names = self._names.intersection(own)
        if is_pytests:
            names -= _NOT_GATHERED
        for name in sorted(names):
            yield name, own[name]
        if not is_pytests:
            return
        for name, key in list(self._keys.items()):
            if key in owner.stash:
                yield f"stash > {name}", owner.stash[key]

    def _follow(self, place: str, value: Any) -> bool:
        """Notes the code, owners and stash keys that a value leads to. Tells whether it is data."""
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
        """Notes the names, module and closure cells of a function, if it is the plugin's own."""
        function = inspect.unwrap(wrapped)
        if not inspect.isfunction(function) or function in self._learnt:
            return
        self._learnt.add(function)
        # In sys.modules, each conftest.py outside a package replaces the one before. So the
        # function's module is looked for among the plugins first.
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
        """Tells whether a class or module counts as the plugin's own code.

        For an installed plugin that means its package. Otherwise it means the user's project.
        """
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
    """Returns the hooks of the plugins that do not hand their state over by themselves."""
    config = session.config
    left_alone = {*OURS, *map(_package, listeners(config)), *syrupy_api.packages(config)}
    installed = _installed(config)
    return [
        FinishHook(session, one.plugin, one.function, installed=_package(one.plugin) in installed)
        for one in config.hook.pytest_sessionfinish.get_hookimpls()
        if _package(one.plugin) not in left_alone
    ]


def listeners(config: pytest.Config) -> list[object]:
    """Returns the plugins whose `pytest_testnodedown` is to be called for each rank that ends.

    They hear of a rank's end as they would of an xdist worker's.
    """
    hook = getattr(config.hook, "pytest_testnodedown", None)
    # Coverage and snapshots must outlast a rank that is lost, so they are handed over separately.
    others = {*OURS, "pytest_cov", *syrupy_api.packages(config)}
    plugins = (one.plugin for one in hook.get_hookimpls()) if hook else ()
    return [plugin for plugin in plugins if _package(plugin) not in others]


def leave_the_end_to_others(
    config: pytest.Config, hooks: list[FinishHook], *, hands_over: bool = False
) -> None:
    """Drops the session's last hooks in a process that sees only a part of the run.

    The process then writes no reports. The project's own hooks still run in it, unless they read
    what tests may fill. With `hands_over`, the hooks of the `listeners` run too, since they fill
    `config.workeroutput`.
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
            # A string may be a name that is passed to getattr.
            yield constant
