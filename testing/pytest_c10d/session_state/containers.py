"""Finds the changes to a list, set, dict or object, and repeats them in another process."""

import collections
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

Place = tuple[Any, ...]
"""The names and keys that lead to a holder. They are the same in every process."""
CONTAINERS = (list, set, dict, collections.deque)
_ATOMS = (str, bytes, int, float, type(None), PurePath, Enum)


class Change(NamedTuple):
    """One element that came or went, one key that was set or deleted, or one counter's step."""

    place: Place
    action: Literal["add", "remove", "set", "delete", "count"]
    key: Any
    value: Any


@dataclass
class Attributes:
    """Some of an object's attributes, which count as the keys of a dict do."""

    read: Callable[[], dict[str, Any]]
    write: Callable[[str, Any], None]
    delete: Callable[[str], None]

    def __setitem__(self, name: str, value: Any) -> None:
        self.write(name, value)

    def __delitem__(self, name: str) -> None:
        self.delete(name)


def contents(holder: Any) -> Any:
    """A shallow copy, as a plain list, set or dict."""
    if isinstance(holder, Attributes):
        return holder.read()
    return next((kind for kind in (dict, set) if isinstance(holder, kind)), list)(holder)


def is_atom(kind: type) -> bool:
    return issubclass(kind, _ATOMS)


def is_plain(value: object, depth: int = 4) -> bool:
    """Whether it is data that can be compared without running anybody's code."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, (*CONTAINERS, tuple, frozenset)):
        return depth > 0 and all(is_plain(part, depth - 1) for part in value)
    return is_atom(type(value))


def changes(place: Place, before: Any, holder: Any) -> Iterator[Change]:
    """From a holder's earlier `contents` to those that it has now."""
    now = contents(holder)
    if isinstance(now, dict):
        counts_from_zero = isinstance(holder, (collections.Counter, collections.defaultdict))
        yield from _changed_keys(place, before, now, counts=counts_from_zero)
        return
    if isinstance(now, set):
        came, went = list(now - before), list(before - now)
    elif len(now) >= len(before) and all(map(operator.is_, before, now)):
        came, went = now[len(before) :], []
    else:
        came, went = _beyond(now, before), _beyond(before, now)
    yield from (Change(place, "remove", None, element) for element in went)
    yield from (Change(place, "add", None, element) for element in came)


def apply(change: Change, holder: Any) -> None:
    _, action, key, value = change
    if action == "add":
        (holder.add if isinstance(holder, set) else holder.append)(value)
    elif action == "remove":
        equal = (one for one in holder if one is value or (is_plain(one) and one == value))
        for one in list(equal)[:1]:
            holder.remove(one)
    elif action == "delete":
        if key in contents(holder):
            del holder[key]
    elif action == "count":
        holder[key] = contents(holder).get(key, 0) + value
    elif isinstance(value, CONTAINERS) and type(old := contents(holder).get(key)) is type(value):
        # Each fresh rank makes anew a container that one process would have made once.
        for part in changes((), type(contents(value))(), value):
            apply(part, old)
    else:
        holder[key] = value


def _changed_keys(
    place: Place, before: dict[Any, Any], now: dict[Any, Any], *, counts: bool
) -> Iterator[Change]:
    if before.keys() == now.keys() and all(map(operator.is_, before.values(), now.values())):
        return
    yield from (Change(place, "delete", key, None) for key in before if key not in now)
    for key, value in now.items():
        old = before.get(key, 0 if counts else None)
        if type(old) is int and type(value) is int and (key in before or value):
            if value != old:
                yield Change(place, "count", key, value - old)
        elif key not in before or old is not value:
            yield Change(place, "set", key, value)


def _beyond(elements: Collection[Any], others: Collection[Any]) -> list[Any]:
    left = collections.Counter(map(id, others))
    found = []
    for element in elements:
        left[id(element)] -= 1
        if left[id(element)] < 0:
            found.append(element)
    return found
