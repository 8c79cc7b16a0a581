"""Gives a rank the test that the controller means, with the controller's parameters.

Each process collects for itself. It orders a set in its own way and draws its own random numbers,
so one id may stand for different parameters in each process. Each parametrized test therefore gets
a fingerprint. A rank picks its test whose fingerprint is closest to the controller's, and replaces
the parameters that still differ with the controller's pickled values.

A family is the list of all the tests that were made of one function.
"""

import contextlib
import pickle
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import pytest

from ..errors import Misuse
from . import marker
from .identity import path_of


class Fingerprint(NamedTuple):
    """A summary of a test's marks and parameters, which other processes can compare with theirs."""

    marks: str
    """A text that names the test's backend, its world size and the marks on its parameters."""
    digests: dict[str, str]
    """The digest of each parameter, by name."""
    function: tuple[str, ...] = ()
    """The file, the enclosing classes and the name of the test's function."""


class Wanted(NamedTuple):
    """The fingerprint of the controller's test, and those of its parameters that can be pickled."""

    fingerprint: Fingerprint
    pickled: dict[str, bytes]


OWN_PARAMETERS = pytest.StashKey[tuple[tuple[str, str], ...]]()
"""The names and digests of the parameters that a rank's test could not get from the controller."""
_FINGERPRINT = pytest.StashKey[Fingerprint]()
_FAMILIES = pytest.StashKey[dict[tuple[str, ...], list[pytest.Function]]]()
_RECEIVED = pytest.StashKey[dict[bytes, object]]()


class Fingerprinter:
    """The plugin that takes fingerprints, in the controller and in its ranks.

    It takes them during collection, before any test can change a parameter's value.
    """

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, Any]:
        made = yield
        several = made if isinstance(made, list) else ()
        family = [one for one in several if hasattr(one, "callspec") and marker.is_ranked(one)]
        if family:
            _take(family)
        return made


def wanted_for(item: pytest.Function) -> Wanted | None:
    """Returns what a rank needs to find the controller's test, or None if it has no fingerprint."""
    from ..protocol import values

    if (fingerprint := _of(item)) is None:
        return None
    pickled = {}
    for name in fingerprint.digests:
        with contextlib.suppress(Misuse):
            pickled[name] = values.dumps(item.callspec.params[name], name, "sent")
    return Wanted(fingerprint, pickled)


def family_of(wanted: Wanted | None, config: pytest.Config) -> Sequence[pytest.Function]:
    """Returns all the tests that this process has made of the wanted test's function."""
    return config.stash.get(_FAMILIES, {}).get(wanted.fingerprint.function, ()) if wanted else ()


def match(named: pytest.Item, family: Sequence[pytest.Item], wanted: Wanted | None) -> pytest.Item:
    """Returns the test that is most like the controller's, with any differing parameters replaced.

    `named` is the test to prefer, which usually has the controller's id.
    """
    if wanted is None or _of(named) == wanted.fingerprint:
        return named
    marks, digests, _ = wanted.fingerprint
    alike: dict[pytest.Item, Fingerprint] = {}
    for candidate in (named, *family):
        own = _of(candidate)
        if own and own.marks == marks:
            alike[candidate] = own
    if not alike:
        own = _of(named)
        raise Misuse(
            f"this id has {own.marks if own else 'no parameters'} in the ranks, but "
            f"{marks} in pytest's process. Every process must collect the same tests: "
            "let no mark depend on time, chance or the process."
        )
    item: Any = min(alike, key=lambda one: len(digests.items() - alike[one].digests.items()))
    own_digests = alike[item].digests
    kept = []
    for name, _ in sorted(digests.items() - own_digests.items()):
        try:
            item.callspec.params[name] = _unpickle(wanted.pickled[name], item.config)
            own_digests[name] = digests[name]
        except Exception:
            kept.append((name, own_digests.get(name, "")))
    item.stash[OWN_PARAMETERS] = tuple(kept)
    return item  # type: ignore[no-any-return]


def _unpickle(data: bytes, config: pytest.Config) -> object:
    """Unpickles a parameter, and returns the same object whenever the same bytes come again.

    pytest keeps a fixture of a wider scope only while its parameter is the same object.
    """
    received = config.stash.setdefault(_RECEIVED, {})
    if data not in received:
        received[data] = pickle.loads(data)
    return received[data]


def _of(item: pytest.Item) -> Fingerprint | None:
    """Returns a test's fingerprint, or None if the test has none."""
    if _FINGERPRINT not in item.stash and marker.is_testcase(item):
        return Fingerprint(marker.case_of(item).label, {})
    return item.stash.get(_FINGERPRINT, None)


def _take(family: list[pytest.Function]) -> None:
    """Takes the fingerprint of each test in a family, and remembers the family."""
    from .digests import Digests

    first = family[0]
    digest = Digests().of
    function = (
        path_of(first, first.config.rootpath),
        first.nodeid.removesuffix(first.name).partition("::")[2],
        first.originalname,
    )
    first.config.stash.setdefault(_FAMILIES, {})[function] = family
    for item in family:
        item.stash[_FINGERPRINT] = _of_call(item.callspec, digest, function)


def fits(call: Any, fingerprint: Fingerprint) -> bool:
    """Tells whether one of pytest's planned calls has a fingerprint's parameters and marks."""
    from .digests import Digests

    return _of_call(call, Digests().of, fingerprint.function) == fingerprint


def _of_call(call: Any, digest: Callable[[object], str], function: tuple[str, ...]) -> Fingerprint:
    given = call.params.items()
    digests = {name: digest(value) for name, value in given if name != marker.CASE_PARAMETER}
    return Fingerprint(_marks(call), digests, function)


def _marks(call: Any) -> str:
    """Describes a planned call's case and marks, without a `skipif` or `xfail` that is false."""
    names = [str(call.params.get(marker.CASE_PARAMETER))]
    for mark in call.marks:
        conditions = [one for one in mark.args if isinstance(one, (bool, int, type(None)))]
        if "condition" in mark.kwargs:
            conditions.append(mark.kwargs["condition"])
        if mark.name not in ("skipif", "xfail") or not conditions or any(conditions):
            names.append(mark.name)
    return names[0] + (f" and the marks {', '.join(names[1:])}" if names[1:] else " and no marks")
