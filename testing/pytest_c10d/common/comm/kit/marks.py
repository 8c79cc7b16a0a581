"""Marks that give a test one item for each operation."""

from collections.abc import Callable, Container, Iterable
from typing import Any, TypeVar

import pytest

from .call import needs_of

_Test = TypeVar("_Test", bound=Callable[..., None])


def reusing_ranks(operation: str) -> list[pytest.MarkDecorator]:
    """Lets a test reuse the last test's ranks, unless it could leave a transfer behind."""
    return [] if operation == "batch_isend_irecv" else [pytest.mark.ranks(isolation="none")]


def needing(operation: str, *names: str) -> pytest.MarkDecorator:
    return pytest.mark.c10d_needs(*needs_of(operation), *names)


def selected_by(operations: Iterable[str]) -> Callable[[_Test], _Test]:
    """For a test of several operations, which -k then finds by the name of each."""

    def decorate(test: _Test) -> _Test:
        vars(test).update(dict.fromkeys(operations, True))
        return test

    return decorate


def each(
    operations: Iterable[str], *needs: str, fresh: Container[str] = ()
) -> pytest.MarkDecorator:
    """Parametrize `operation`, skipping those that the backend lacks.

    Tests of the operations in `fresh` get a group of their own. The rest share one.
    """
    cases: list[Any] = [
        pytest.param(
            name, marks=[needing(name, *needs), *([] if name in fresh else reusing_ranks(name))]
        )
        for name in operations
    ]
    return pytest.mark.parametrize("operation", cases)
