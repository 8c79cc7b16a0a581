"""Fixtures that run in the controller, and whose values are sent to the ranks."""

import functools
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pytest

from .._compat import pytest_api
from ..errors import Misuse
from ..protocol import values
from .marker import RUN_RANKS

_MARK, _NEEDS = "c10d_is_shared", "c10d_needs"
NO_WORLD = "a shared fixture runs outside the ranks, so it cannot use the world fixture"
NO_NESTING = (
    "run_ranks cannot be used inside a ranked test, which is on ranks already; drop the ranks "
    "marker, or call it from a shared_fixture"
)


def shared_fixture(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Like `pytest.fixture`, but it runs in pytest's own process, and ranks get a copy."""

    def declare(function: Callable[..., Any]) -> Any:
        if not callable(function):
            raise TypeError(f"shared_fixture takes keywords, such as scope=; got {function!r}")
        setattr(function, _MARK, True)
        return pytest.fixture(**options)(function)

    return declare if function is None else declare(function)


def check(item: pytest.Item, *, is_ranked: bool) -> None:
    """Refuse a fixture that would run in the wrong process."""
    if not {"world", RUN_RANKS}.intersection(getattr(item, "fixturenames", ())):
        return
    in_ranks = _needed_in_ranks(item)
    if is_ranked and RUN_RANKS in in_ranks:
        raise Misuse(NO_NESTING)
    for name in in_ranks:
        if _is_shared(item, name) and "world" in _reach(item, [name], past_shared=True):
            raise Misuse(f"fixture {name!r}: {NO_WORLD}")


def produce(item: pytest.Item) -> dict[str, object]:
    """In the controller: run the item's shared fixtures, as far as they have not run yet."""
    __tracebackhide__ = True
    names = [name for name in _needed_in_ranks(item) if _is_shared(item, name)]
    return {name: pytest_api.fixture_value(item, name) for name in names}


def pack(produced: Mapping[str, object]) -> dict[str, bytes]:
    return {
        name: values.dumps(value, f"the value of the shared fixture {name!r}", "sent to the ranks")
        for name, value in produced.items()
    }


def receive(item: pytest.Item, packed: Mapping[str, bytes]) -> None:
    """In a rank: have the shared fixtures give these values, and drop what only they need."""
    for name, data in packed.items():
        definition = pytest_api.fixture_definitions(item, name)[-1]
        # A kept rank still has the value of an earlier run of the fixture.
        if getattr(definition.func, "args", None) != (data,):
            stand_in = functools.partial(_unpack, data)
            vars(stand_in).update({_MARK: True, _NEEDS: _needs(definition)})
            pytest_api.replace_fixture(item, definition, stand_in)
    vars(item)["fixturenames"] = _needed_in_ranks(item)


def refuse_to_run(definition: "pytest.FixtureDef[Any]") -> None:
    """In a rank, for a shared fixture whose value was not sent."""
    __tracebackhide__ = True
    if hasattr(definition.func, _MARK) and not isinstance(definition.func, functools.partial):
        raise Misuse(
            f"the shared fixture {definition.argname!r} must be known before the ranks start: "
            "name it as an argument, not in getfixturevalue() or in an override of the same name"
        )


def _unpack(data: bytes) -> object:
    return pickle.loads(data)


def _needs(definition: "pytest.FixtureDef[Any]") -> Sequence[str]:
    """The fixtures that it asks for, even after a sent value has replaced its function."""
    return getattr(definition.func, _NEEDS, definition.argnames)


def _is_shared(item: pytest.Item, name: str) -> bool:
    return any(hasattr(one.func, _MARK) for one in pytest_api.fixture_definitions(item, name)[-1:])


def _needed_in_ranks(item: pytest.Item) -> list[str]:
    """In pytest's order. Those that only shared fixtures need are left out."""
    names: list[str] = getattr(item, "fixturenames", [])
    if not (shared := [name for name in names if _is_shared(item, name)]):
        return names
    outside = _reach(item, shared, past_shared=True)
    asked = [*pytest_api.requested_names(item), *(name for name in names if name not in outside)]
    inside = _reach(item, asked, past_shared=False)
    return [name for name in names if name in inside]


def _reach(item: pytest.Item, names: Iterable[str], *, past_shared: bool) -> set[str]:
    reached, due = set(), list(names)
    while due:
        if (name := due.pop()) not in reached:
            reached.add(name)
            chain = pytest_api.fixture_definitions(item, name)
            for definition in reversed(chain if past_shared or not _is_shared(item, name) else ()):
                due += _needs(definition)
                # It needs the fixture that it overrides only if it asks for that.
                if name not in _needs(definition):
                    break
    return reached
