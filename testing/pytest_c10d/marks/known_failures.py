"""Which known failures cover which tests."""

import functools
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

import pytest

from ..backends import machine
from ..backends.backend import Backend
from ..backends.known_failure import KnownFailure
from ..errors import Misuse

_BASES_PACKAGE = "pytest_c10d.common"
CHECKED_FILE = "conformance.py"
CHECKED = {
    f"Test{name}": f"Abstract{name}Test"
    for name in ("Comm", "DeviceMesh", "DistributedDataParallel", "Timeout")
}
"""The classes that `c10d-test check` runs, each with its base."""


class Name(NamedTuple):
    """A test as a known failure may address it."""

    scopes: frozenset[str]
    """Its file's name, and the names of its class and that class's bases."""
    function: str
    parameters: str | None
    """The "[...]" of its id, or None for a test that has not been collected."""


def name_of(item: pytest.Function) -> Name:
    classes = [cls.__name__ for cls in item.cls.__mro__] if item.cls else []
    parameters = item.name.removeprefix(item.originalname)
    # A class of the user's own keeps its name to itself.
    taken = frozenset(name for name in CHECKED if hasattr(item.module, name)) if classes else ()
    return Name(scopes_of([item.path.name, *classes], taken), item.originalname, parameters)


def scopes_of(names: Sequence[str], taken: Collection[str] = ()) -> frozenset[str]:
    """A subclass of a base also answers to the file and class that `c10d-test check` gives it."""
    checked = [name for name, base in CHECKED.items() if base in names and name not in taken]
    return frozenset([*names, *checked, *[CHECKED_FILE] * bool(checked)])


def entries_for(item: pytest.Function, backend: Backend | None) -> tuple[KnownFailure, ...]:
    """The backend's known failures, then those of the class and each of its bases.

    A class's `known_failures` add to its bases', where the suite records the defects of torch
    itself, which every backend shares.
    """
    entries = list(backend.known_failures if backend else ())
    for cls in item.cls.__mro__ if item.cls else ():
        own = vars(cls).get("known_failures")
        if isinstance(own, (list, tuple)):
            entries += (entry for entry in own if isinstance(entry, KnownFailure))
    return tuple(entries)


def covering(item: pytest.Function, backend: Backend | None) -> list[KnownFailure]:
    entries = entries_for(item, backend)
    name = name_of(item) if entries else None
    return [
        entry
        for entry in entries
        if name and matches(entry, name) and entry.applies(machine.torch_version(), sys.platform)
    ]


def matches(entry: KnownFailure, name: Name) -> bool:
    scopes, function, parameters = _split(entry.test)
    return (
        scopes <= name.scopes
        and bool(function.fullmatch(name.function))
        and (name.parameters is None or bool(parameters.fullmatch(name.parameters)))
    )


def check_all_match(tests: Iterable[tuple[pytest.Function, Backend | None]]) -> None:
    """Refuse an entry that matches no test, among those collected and the bases' own."""
    names: dict[KnownFailure, list[Name]] = {}
    for item, backend in tests:
        if entries := entries_for(item, backend):
            name = name_of(item)
            for entry in entries:
                names.setdefault(entry, []).append(name)
    stale = [entry.test for entry, seen in names.items() if _is_stale(entry, seen)]
    if stale:
        raise Misuse(f"these known failures match no test: {', '.join(map(repr, stale))}")


def _is_stale(entry: KnownFailure, collected: list[Name]) -> bool:
    if any(matches(entry, name) for name in collected):
        return False
    scopes = _split(entry.test)[0]
    if scopes and not any(scopes <= name.scopes for name in collected):
        # Its file or class is not part of this run.
        return False
    functions = {name.function for name in collected}
    return not any(matches(entry, name) for name in _base_tests() if name.function not in functions)


@functools.cache
def _base_tests() -> list[Name]:
    bases = __import__(_BASES_PACKAGE, fromlist=["__all__"])
    classes = [value for value in vars(bases).values() if isinstance(value, type)]
    return [
        Name(scopes_of([base.__name__ for base in cls.__mro__]), function, None)
        for cls in classes
        for function in dir(cls)
        if function.startswith("test")
    ]


@functools.cache
def _split(pattern: str) -> tuple[frozenset[str], re.Pattern[str], re.Pattern[str]]:
    path, bracket, parameters = pattern.partition("[")
    *scopes, function = path.split("::")
    # An id may have folders before its file.
    scopes = [PureWindowsPath(scope).name for scope in scopes]
    return frozenset(scopes), _wildcard(function), _wildcard(bracket + parameters or "*")


def _wildcard(text: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, text.split("*"))))
