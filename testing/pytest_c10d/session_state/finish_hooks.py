"""The plugins that have a `pytest_sessionfinish`, and the state that each one's code can reach."""

import functools
import inspect
import itertools
import os
import sys
import types
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import pytest

from .._compat import pytest_api
from .._compat.python_api import LIBRARY_FOLDERS
from . import containers
from .containers import CONTAINERS, Attributes, Change, Place

_OURS = ("_pytest", "pytest", "pytest_c10d", "xdist")
_DEPTH = 6
# What pytest and xdist keep on the config and the session.
_NOT_GATHERED = {"args", "items", "keywords", "workerinput", "workeroutput", "exitstatus"}
_CODE = (types.FunctionType, types.ModuleType, type)


@dataclass
class Snapshot:
    """The holders that a hook can reach, and what was in each."""

    holders: dict[Place, Any] = field(default_factory=dict)
    contents: dict[Place, Any] = field(default_factory=dict)
    objects: dict[Place, object] = field(default_factory=dict)
    """The objects whose state that is. Each process has its own at the same place."""

    def changes(self) -> Iterator[Change]:
        for place, holder in self.holders.items():
            yield from containers.changes(place, self.contents[place], holder)


class FinishHook:
    """One plugin's hook, and the state that its code or the code that it calls names."""

    def __init__(self, session: pytest.Session, plugin: Any, hook: Any, *, installed: bool) -> None:
        self.plugin = plugin
        self._session = session
        self._package = _package(plugin) if installed else None
        self._names: set[str] = set()
        self._functions: set[types.FunctionType] = set()
        self._modules: dict[str, types.ModuleType] = {}
        self._cells: dict[str, types.CellType] = {}
        self._is_own: Callable[[Any], bool] = functools.cache(self._decide_is_own)
        self.name = self._name_of(plugin if inspect.ismodule(plugin) else type(plugin))
        self._learn(hook)

    def snapshot(self, leave_out: Container[object] = ()) -> Snapshot:
        """It does not look inside the entries of a dict whose keys are to be left out."""
        self._left_out = leave_out
        while True:
            known, self._found = len(self._functions), Snapshot()
            self._seen: set[int] = set()
            for name, owner in (("config", self._session.config), ("session", self._session)):
                self._visit_attributes((name,), owner, self._names - _NOT_GATHERED)
            if not inspect.ismodule(self.plugin):
                self._visit_attributes(("self",), self.plugin, self._names)
            for name, module in sorted(self._modules.items()):
                self._visit_attributes((name,), module, self._names)
            for name, cell in sorted(self._cells.items()):
                self._note((name,), _variable(cell), None)
            if len(self._functions) == known:
                return self._found

    @functools.cached_property
    def sees_reports(self) -> bool:
        """Whether code that could change its state runs as a rank makes a report."""
        makers = self._session.config.hook.pytest_runtest_makereport.get_hookimpls()
        return not self._package or any(_package(one.plugin) == self._package for one in makers)

    def goes_by_data(self) -> bool:
        """Whether it reads plain data, and does not just end such things as a server."""
        found = self.snapshot().holders.values()
        return any(isinstance(one, CONTAINERS) and containers.is_plain(one) for one in found)

    def _learn(self, function: Any) -> None:
        for part in ("fget", "func", "__func__"):
            function = getattr(function, part, function)
        function = inspect.unwrap(function)
        if not inspect.isfunction(function) or function in self._functions:
            return
        if module := sys.modules.get(function.__module__ or ""):
            # Each conftest.py outside a package takes that name from the one before.
            plugins = self._session.config.pluginmanager.get_plugins()
            same = (
                one for one in plugins if getattr(one, "__dict__", None) is function.__globals__
            )
            module = next(same, module)
        if module and self._is_own(module):
            self._functions.add(function)
            self._names.update(_names_in(function.__code__))
            self._modules[self._name_of(module)] = module
            for name, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            ):
                self._cells[f"{function.__qualname__}.{name}"] = cell

    def _visit(self, place: Place, value: Any) -> None:
        kind = type(value)
        if id(value) in self._seen or len(place) > _DEPTH:
            return
        if issubclass(kind, CONTAINERS):
            self._note(place, value, value)
        elif issubclass(kind, pytest.StashKey):
            for name, owner in (("config", self._session.config), ("session", self._session)):
                self._note((*place, name), _entry(owner.stash, value), None)
        elif issubclass(kind, (types.FunctionType, types.MethodType)):
            self._learn(value)
        elif issubclass(kind, (types.ModuleType, type)):
            if self._is_own(value):
                self._visit_attributes((self._name_of(value),), value, self._names)
        elif self._has_state(kind) and hasattr(value, "__dict__"):
            # All of them, since a hook may write the whole object out.
            self._visit_attributes(place, value, None)

    def _visit_attributes(self, place: Place, owner: Any, names: set[str] | None) -> None:
        if id(owner) in self._seen:
            return
        self._note(place, _attributes(owner, names), owner)
        for name in sorted(self._names.intersection(vars(owner))):
            if isinstance(value := vars(owner)[name], _CODE):
                self._visit(place, value)
            elif isinstance(
                value, (property, functools.cached_property, classmethod, staticmethod)
            ):
                self._learn(value)
        for base in owner.__mro__[1:] if isinstance(owner, type) else type(owner).__mro__:
            self._visit(place, base)

    def _note(self, place: Place, holder: Any, owner: object) -> None:
        found = self._found
        found.holders[place] = holder
        found.contents[place] = contents = containers.contents(holder)
        if owner is not None:
            self._seen.add(id(owner))
            found.objects[place] = owner
        if not isinstance(contents, dict):
            return
        # By their types first, since a dict may have an entry for each of thousands of tests.
        if any(map(self._has_state, set(map(type, contents.values())))):
            for key in itertools.filterfalse(self._left_out.__contains__, contents):
                self._visit((*place, key), contents[key])

    def _has_state(self, kind: type) -> bool:
        usual = (*CONTAINERS, pytest.StashKey, types.SimpleNamespace)
        return issubclass(kind, usual) or (self._is_own(kind) and not containers.is_atom(kind))

    def _decide_is_own(self, thing: type | types.ModuleType) -> bool:
        """Of an installed plugin's package, or else of the project under test."""
        if self._package or _package(thing) in _OURS:
            return _package(thing) == self._package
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
    installed = _installed(session.config)
    return [
        FinishHook(session, one.plugin, one.function, installed=_package(one.plugin) in installed)
        for one in session.config.hook.pytest_sessionfinish.get_hookimpls()
        if _package(one.plugin) not in _OURS and _package(one.plugin) != "__channelexec__"
    ]


def leave_the_end_to_others(config: pytest.Config, hooks: list[FinishHook]) -> None:
    """Drops hooks in a process that has seen only a part of the run, and writes no report.

    The project's own hooks still run there, unless they read gathered data.
    """
    foreign = {*_OURS, *_installed(config)}
    blind = [one.plugin for one in hooks if one.goes_by_data()]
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


def _attributes(owner: object, names: set[str] | None) -> Attributes:
    def read() -> dict[str, Any]:
        found = vars(owner)
        wanted = found if names is None else sorted(names.intersection(found))
        return {name: found[name] for name in wanted if not isinstance(found[name], _CODE)}

    return Attributes(read, functools.partial(setattr, owner), functools.partial(delattr, owner))


def _variable(cell: types.CellType) -> Attributes:
    """One that a function has from the function around it."""
    return Attributes(
        lambda: {} if cell == types.CellType() else {"value": cell.cell_contents},
        lambda _, value: setattr(cell, "cell_contents", value),
        lambda _: delattr(cell, "cell_contents"),
    )


def _entry(stash: pytest.Stash, key: "pytest.StashKey[Any]") -> Attributes:
    return Attributes(
        lambda: {"stash": stash[key]} if key in stash else {},
        lambda _, value: stash.__setitem__(key, value),
        lambda _: stash.__delitem__(key),
    )
