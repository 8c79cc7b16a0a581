"""Matches known failures with the tests that they cover."""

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
    """The parts of a test's name that a known failure can match."""

    scopes: frozenset[str]
    """The names of the test's file, of its class, and of that class's bases."""
    function: str
    parameters: str | None
    """The "[...]" of the test's id, or None for a test that has not been collected."""


def name_of(item: pytest.Function) -> Name:
    """Returns the `Name` of a collected test."""
    classes = [cls.__name__ for cls in item.cls.__mro__] if item.cls else []
    parameters = item.name.removeprefix(item.originalname)
    # If the user's module has a class with a name from `CHECKED`, the name means only that class.
    taken = frozenset(name for name in CHECKED if hasattr(item.module, name)) if classes else ()
    return Name(scopes_of([item.path.name, *classes], taken), item.originalname, parameters)


def scopes_of(names: Sequence[str], taken: Collection[str] = ()) -> frozenset[str]:
    """Returns the names of files and classes by which a known failure can address a test.

    They are `names`, and for a subclass of a base, also the file and the class in which `c10d-test
    check` runs that base, unless the name of that class is `taken`.
    """
    checked = [name for name, base in CHECKED.items() if base in names and name not in taken]
    if checked:
        return frozenset([*names, *checked, CHECKED_FILE])
    return frozenset(names)


def entries_for(item: pytest.Function, backend: Backend | None) -> tuple[KnownFailure, ...]:
    """Returns the backend's known failures, then those of the test's class and each of its bases.

    A class's `known_failures` add to those of its bases. In the bases the suite records the defects
    of torch itself, which every backend shares.
    """
    entries = list(backend.known_failures if backend else ())
    classes = item.cls.__mro__ if item.cls else ()
    for cls in classes:
        own = vars(cls).get("known_failures")
        if isinstance(own, (list, tuple)):
            entries += (entry for entry in own if isinstance(entry, KnownFailure))
    return tuple(entries)


def covering(item: pytest.Function, backend: Backend | None) -> list[KnownFailure]:
    """Returns the known failures that match a test, and apply to this torch and this platform."""
    entries = entries_for(item, backend)
    name = name_of(item) if entries else None
    return [
        entry
        for entry in entries
        if name and matches(entry, name) and entry.applies(machine.torch_version(), sys.platform)
    ]


def matches(entry: KnownFailure, name: Name) -> bool:
    """Tells whether a known failure's pattern matches a test's name."""
    scopes, function, parameters = _split(entry.test)
    return (
        scopes <= name.scopes
        and bool(function.fullmatch(name.function))
        and (name.parameters is None or bool(parameters.fullmatch(name.parameters)))
    )


def check_all_match(tests: Iterable[tuple[pytest.Function, Backend | None]]) -> None:
    """Raises `Misuse` if a known failure matches no collected test, and no test of the bases."""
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
        # The entry's file or class is not part of this run.
        return False
    functions = {name.function for name in collected}
    return not any(matches(entry, name) for name in _base_tests() if name.function not in functions)


@functools.cache
def _base_tests() -> list[Name]:
    """Returns the names of all the tests of the conformance suite's bases."""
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
    """Splits a known failure's `test` into scopes, and patterns for the function and parameters."""
    path, bracket, parameters = pattern.partition("[")
    *scopes, function = path.split("::")
    # An id may have folders before its file.
    scopes = [PureWindowsPath(scope).name for scope in scopes]
    return frozenset(scopes), _wildcard(function), _wildcard(bracket + parameters or "*")


def _wildcard(text: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, text.split("*"))))
