"""Marks that run a test once for each operation, and say what the test needs."""

from collections.abc import Callable, Container, Iterable
from typing import TypeVar

import pytest

from .call import needs_of

_Test = TypeVar("_Test", bound=Callable[..., None])


def reusing_ranks(operation: str) -> list[pytest.MarkDecorator]:
    """Returns the marks that let a test reuse the last test's ranks and their group.

    There are none for `batch_isend_irecv`, whose tests could leave a transfer behind.
    """
    return [] if operation == "batch_isend_irecv" else [pytest.mark.ranks(isolation="none")]


def needing(operation: str, *names: str) -> pytest.MarkDecorator:
    """Returns a mark that skips a test unless the backend has the operation and `names`."""
    return pytest.mark.c10d_needs(*needs_of(operation), *names)


def selected_by(operations: Iterable[str]) -> Callable[[_Test], _Test]:
    """Returns a decorator that lets `-k` find a test by the name of each of its operations."""

    def decorate(test: _Test) -> _Test:
        vars(test).update(dict.fromkeys(operations, True))
        return test

    return decorate


def each(
    operations: Iterable[str], *needs: str, fresh: Container[str] = ()
) -> pytest.MarkDecorator:
    """Returns a mark that parametrizes `operation`, and skips the cases that the backend lacks.

    Every case also needs the capabilities in `needs`. The cases of the operations in `fresh` get a
    group of their own. The other cases share a group where `reusing_ranks` allows it.
    """
    cases = []
    for name in operations:
        marks = [needing(name, *needs)]
        if name not in fresh:
            marks += reusing_ranks(name)
        cases.append(pytest.param(name, marks=marks))
    return pytest.mark.parametrize("operation", cases)
