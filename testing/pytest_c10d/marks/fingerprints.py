"""Lets a rank find the test that the controller means, when ids alone do not tell.

Each process orders a set in its own way, so one id may stand for other parameters in each.
"""

import collections
import hashlib
import re
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import pytest

from ..errors import Misuse
from . import marker


class Fingerprint(NamedTuple):
    """What a test is besides its id, as digests that other processes can compare."""

    marks: str
    """Its backend, its size and the marks on its parameters."""
    values: str = ""
    """Its parameters. Together with the marks, they identify it among its function's tests."""
    family: str = ""
    """All of the function's tests, in any order."""


_FINGERPRINT = pytest.StashKey[Fingerprint]()
_FAMILY = pytest.StashKey[dict[str, pytest.Item]]()
_DEPTH = 4
_MOST_PARTS = 50
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


class Fingerprinter:
    """A plugin of the controller and its ranks. It looks before any test can change a value."""

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, Any]:
        made = yield
        several = made if isinstance(made, list) else ()
        _take([item for item in several if hasattr(item, "callspec") and marker.is_ranked(item)])
        return made


def of(item: pytest.Item) -> Fingerprint | None:
    if _FINGERPRINT not in item.stash and marker.is_testcase(item):
        return Fingerprint(marker.case_of(item).label)
    return item.stash.get(_FINGERPRINT, None)


def match(item: pytest.Item, wanted: Fingerprint | None) -> pytest.Item:
    """Among the tests of this item's function, the one that has the controller's fingerprint."""
    own = of(item)
    if wanted is None or own == wanted:
        return item
    if own and own.values and own.family == wanted.family:
        return item.stash[_FAMILY][wanted.values]
    # Values may be drawn at random. That is no harm while the same is expected of them.
    if own is None or own.marks != wanted.marks:
        raise Misuse(
            f"this id has {own.marks if own else 'no parameters'} in the ranks, but "
            f"{wanted.marks} in pytest's process. Every process must collect the same tests: "
            "sort parameters that come from a set, and draw none from time, chance or the process."
        )
    return item


def _take(items: list[pytest.Function]) -> None:
    seen: collections.Counter[str] = collections.Counter()
    family: dict[str, pytest.Item] = {}
    for item in items:
        digest = _digest([_marks(item), _describe(item.callspec.params, _DEPTH)])
        seen[digest] += 1
        family[f"{digest}-{seen[digest]}"] = item
    whole = _digest(sorted(family))
    for values, item in zip(family, items, strict=True):
        item.stash[_FINGERPRINT] = Fingerprint(_marks(item), values, whole)
        item.stash[_FAMILY] = family


def _marks(item: pytest.Function) -> str:
    names = [str(item.callspec.params.get(marker.CASE_PARAMETER))]
    for mark in item.callspec.marks:
        conditions = [one for one in mark.args if isinstance(one, (bool, int, type(None)))]
        conditions += [mark.kwargs["condition"]] if "condition" in mark.kwargs else []
        if mark.name not in ("skipif", "xfail") or not conditions or any(conditions):
            names.append(mark.name)
    return names[0] + (f" and the marks {', '.join(names[1:])}" if names[1:] else " and no marks")


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()[:16]


def _describe(value: object, depth: int) -> str:
    """A text that is the same for equal values in any process, as far as it can tell."""
    try:
        return _spell(value, depth)
    except Exception:
        # Such as a proxy that is not bound yet. Only its marks then tell it from its siblings.
        return type(value).__name__


def _spell(value: object, depth: int) -> str:
    kind = type(value)
    if isinstance(value, (str, bytes)):
        return repr(value[:1000])
    if isinstance(value, (int, float)):
        return hex(value) if isinstance(value, int) else value.hex()
    if depth == 0 or isinstance(value, marker.Case):
        return kind.__name__
    if isinstance(value, (set, frozenset, dict)):
        if len(value) > _MOST_PARTS:
            return str(len(value))
        parts = value.items() if isinstance(value, dict) else zip(value)
        return str(sorted([_describe(one, depth - 1) for one in part] for part in parts))
    if isinstance(value, (list, tuple)):
        return str([_describe(part, depth - 1) for part in value[:_MOST_PARTS]])
    if isinstance(name := getattr(value, "__qualname__", None), str):
        return name
    if hasattr(value, "__dict__"):
        return kind.__name__ + _describe(dict(vars(value)), depth)
    return _ADDRESS.sub("", repr(value))
