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

_MARK = "c10d_is_shared"
_NEEDS = "c10d_needs"
NO_WORLD = "a shared fixture runs outside the ranks, so it cannot use the world fixture"
NO_NESTING = (
    "run_ranks cannot be used inside a ranked test, which is on ranks already; drop the ranks "
    "marker, or call it from a shared_fixture"
)


def shared_fixture(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Declares a fixture that runs in pytest's own process, and whose value is sent to the ranks.

    Use it as a decorator in place of `pytest.fixture`, whose keywords it takes, such as
    `scope="session"`. The fixture and its teardown run in pytest's own process, or in each of
    xdist's workers. Every rank gets a pickled copy of the value, so for a server, yield its
    address. The fixture is torn down after the ranks' fixtures.

    A shared fixture may use other fixtures, including `run_ranks`, but not `world`. The fixtures
    that it uses run in pytest's process too.

    A test must name a shared fixture as an argument, or the fixture must be `autouse`.
    `getfixturevalue` does not work, because the value has to be known before the ranks start.
    """

    def declare(function: Callable[..., Any]) -> Any:
        if not callable(function):
            raise TypeError(f"shared_fixture takes keywords, such as scope=; got {function!r}")
        setattr(function, _MARK, True)
        return pytest.fixture(**options)(function)

    return declare if function is None else declare(function)


def check(item: pytest.Item, *, is_ranked: bool) -> None:
    """Raises `Misuse` if one of the test's fixtures would run in the wrong process."""
    if not {"world", RUN_RANKS}.intersection(getattr(item, "fixturenames", ())):
        return
    in_ranks = _needed_in_ranks(item)
    if is_ranked and RUN_RANKS in in_ranks:
        raise Misuse(NO_NESTING)
    for name in in_ranks:
        if _is_shared(item, name) and "world" in _reach(item, [name], past_shared=True):
            raise Misuse(f"fixture {name!r}: {NO_WORLD}")


def produce(item: pytest.Item) -> dict[str, object]:
    """Returns the values of a test's shared fixtures, running those that have not run yet.

    The controller calls this function.
    """
    __tracebackhide__ = True
    names = [name for name in _needed_in_ranks(item) if _is_shared(item, name)]
    return {name: pytest_api.fixture_value(item, name) for name in names}


def pack(produced: Mapping[str, object]) -> dict[str, bytes]:
    """Pickles the value of each shared fixture, to be sent to the ranks."""
    return {
        name: values.dumps(value, f"the value of the shared fixture {name!r}", "sent to the ranks")
        for name, value in produced.items()
    }


def receive(item: pytest.Item, packed: Mapping[str, bytes]) -> None:
    """Makes a test's shared fixtures give the values that were sent to this rank.

    The fixtures that only shared fixtures need are dropped from the test.
    """
    for name, data in packed.items():
        definition = pytest_api.fixture_definitions(item, name)[-1]
        # A kept rank still has the value of an earlier run of the fixture.
        if getattr(definition.func, "args", None) != (data,):
            stand_in = functools.partial(_unpack, data)
            vars(stand_in).update({_MARK: True, _NEEDS: _needs(definition)})
            pytest_api.replace_fixture(item, definition, stand_in)
    vars(item)["fixturenames"] = _needed_in_ranks(item)


def refuse_to_run(definition: "pytest.FixtureDef[Any]") -> None:
    """Raises `Misuse` if a rank is about to run a shared fixture, whose value was not sent."""
    __tracebackhide__ = True
    if hasattr(definition.func, _MARK) and not isinstance(definition.func, functools.partial):
        raise Misuse(
            f"the shared fixture {definition.argname!r} must be known before the ranks start: "
            "name it as an argument, not in getfixturevalue() or in an override of the same name"
        )


def _unpack(data: bytes) -> object:
    return pickle.loads(data)


def _needs(definition: "pytest.FixtureDef[Any]") -> Sequence[str]:
    """Returns the fixtures that a fixture asks for, even after a sent value has replaced it."""
    return getattr(definition.func, _NEEDS, definition.argnames)


def _is_shared(item: pytest.Item, name: str) -> bool:
    return any(hasattr(one.func, _MARK) for one in pytest_api.fixture_definitions(item, name)[-1:])


def _needed_in_ranks(item: pytest.Item) -> list[str]:
    """Returns the names of the fixtures that a test needs in its ranks, in pytest's order.

    The fixtures that only shared fixtures need are left out.
    """
    names: list[str] = getattr(item, "fixturenames", [])
    shared = [name for name in names if _is_shared(item, name)]
    if not shared:
        return names
    outside = _reach(item, shared, past_shared=True)
    asked = [*pytest_api.requested_names(item), *(name for name in names if name not in outside)]
    inside = _reach(item, asked, past_shared=False)
    return [name for name in names if name in inside]


def _reach(item: pytest.Item, names: Iterable[str], *, past_shared: bool) -> set[str]:
    """Returns these fixtures' names, with those of all the fixtures that they need in turn.

    The needs of a shared fixture are followed only with `past_shared`.
    """
    reached = set()
    due = list(names)
    while due:
        name = due.pop()
        if name in reached:
            continue
        reached.add(name)
        chain = pytest_api.fixture_definitions(item, name)
        if not past_shared and _is_shared(item, name):
            continue
        for definition in reversed(chain):
            due += _needs(definition)
            # A fixture needs the fixture that it overrides only if it asks for its own name.
            if name not in _needs(definition):
                break
    return reached
