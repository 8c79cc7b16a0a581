"""A test's changes to gathered state, on their way from its ranks to pytest's process."""

import collections
import io
import pickle
from collections.abc import Generator, Iterable, Sequence, Set
from typing import Any

import cloudpickle
import pytest

from .._compat import pytest_api
from ..marks.identity import key_of
from ..protocol.reports import StateChange
from . import containers
from .containers import Change, Place
from .finish_hooks import FinishHook, Snapshot


class Sender:
    """In a rank, as a plugin: notes what changes from one `take` to the next."""

    def __init__(self, hooks: Sequence[FinishHook]) -> None:
        self._before = {hook: hook.snapshot() for hook in hooks}
        self._by_reports: list[Change] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, object, object]:
        """What a plugin takes from a rank's report, it takes again from the test's real one."""
        snapshots = [hook.snapshot() for hook in self._before if hook.sees_reports]
        report = yield
        self._by_reports += (change for one in snapshots for change in one.changes())
        return report

    def take(self) -> tuple[StateChange, ...]:
        by_reports, self._by_reports = set(map(_identity, self._by_reports)), []
        taken: list[StateChange] = []
        for hook, before in self._before.items():
            if changes := list(before.changes()):
                own = (change for change in changes if _identity(change) not in by_reports)
                taken += (_pack(hook, before, change) for change in own)
                self._before[hook] = hook.snapshot()
        return tuple(taken)


class Receiver:
    """In pytest's process: made before a test, it makes the ranks' changes after the test."""

    def __init__(
        self, hooks: Sequence[FinishHook], session: pytest.Session, past: Set[str]
    ) -> None:
        """`past` has the ids of earlier tests. A plugin's records of those would slow each test."""
        self._session, self._past = session, past
        self._before = {hook: hook.snapshot(past) for hook in hooks}

    def merge(self, each_rank: Sequence[Sequence[StateChange]]) -> list[str]:
        """Makes the changes. A hook that cannot get all of them is dropped, with a message."""
        problems = []
        own = {hook: list(before.changes()) for hook, before in self._before.items()}
        # Two hooks may read one list, and it changes once.
        merged: set[object] = set()
        for hook, before in self._before.items():
            theirs = [[one for one in rank if one.hook == hook.name] for rank in each_rank]
            try:
                changes = self._distinct(hook, own[hook], theirs)
                if not all(self._past.isdisjoint(change.place) for change in changes):
                    before.holders = hook.snapshot().holders | before.holders
                for change in changes:
                    holder = before.holders.get(change.place)
                    if holder is not None and _slot(before, change) not in merged:
                        containers.apply(change, holder)
                merged.update(_slot(before, change) for change in changes)
            except _Lost as lost:
                problems.append(
                    f"The pytest_sessionfinish of {hook.name} reads {lost}. That hook would go "
                    "by a part of the run, so it will not be called. Gather plain data, with the "
                    "rank in any key, or leave the plugin out of runs with ranked tests."
                )
                self._refuse(hook)
        return problems

    def _refuse(self, hook: FinishHook) -> None:
        config = self._session.config
        pytest_api.drop_session_end(config, lambda plugin: plugin is hook.plugin)

    def _distinct(
        self, hook: FinishHook, own: list[Change], theirs: list[list[StateChange]]
    ) -> list[Change]:
        """A change that several processes have made counts once, as in a test with no ranks."""
        before = self._before[hook]
        made = collections.Counter(_pack(hook, before, one).digest for one in own)
        values = {(one.place, one.key): one.value for one in own if one.action == "set"}
        set_here = set(values)
        distinct = []
        for rank in theirs:
            seen: collections.Counter[bytes] = collections.Counter()
            for gathered in rank:
                seen[gathered.digest] += 1
                if seen[gathered.digest] <= made[gathered.digest] and not gathered.problem:
                    continue
                change = self._unpack(gathered, before, own)
                if change and not _is_overruled(change, values, set_here):
                    distinct.append(change)
            made |= seen
        return distinct

    def _unpack(self, gathered: StateChange, before: Snapshot, own: list[Change]) -> Change | None:
        problem = gathered.problem
        try:
            if not problem:
                return Change(*_Unpickler(gathered.pickled, before, self._session).load())
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        if any(_describe(one) == gathered.where for one in own):
            # The hook that put it there has run here too, so the plugin has a record of its own.
            return None
        raise _Lost(f"{gathered.where}, and what a rank put there cannot be sent ({problem})")


class _Lost(Exception):
    """Says what a hook cannot be given."""


def _is_overruled(change: Change, values: dict[Any, Any], set_here: set[Any]) -> bool:
    """Of several values for one key, any beats an empty one, and then this process's wins."""
    slot = (change.place, change.key)
    if change.action != "set" or isinstance(change.value, containers.CONTAINERS):
        return change.action == "set" and slot in set_here and _is_something(values[slot])
    if slot not in values or not _is_something(values[slot]):
        values[slot] = change.value
        return False
    if slot not in set_here and containers.is_plain(change.value) and change.value:
        where, first = _describe(change), values[slot]
        raise _Lost(f"{where}, which one rank set to {first!r} and another to {change.value!r}")
    return True


def _is_something(value: object) -> bool:
    return not containers.is_plain(value) or bool(value)


def _identity(change: Change) -> tuple[Any, ...]:
    return change.place, change.key, None if change.action == "count" else id(change.value)


def _slot(before: Snapshot, change: Change) -> tuple[object, object]:
    """Where a change goes, by whichever way that was reached."""
    owner = before.objects.get(change.place)
    return change.place if owner is None else id(owner), change.key


def _describe(change: Change) -> str:
    parts: Iterable[Any] = (*change.place, *([] if change.key is None else [change.key]))
    return " > ".join(part if isinstance(part, str) else "..." for part in parts)


def _pack(hook: FinishHook, before: Snapshot, change: Change) -> StateChange:
    where, file = _describe(change), io.BytesIO()
    try:
        _Pickler(file, before).dump(tuple(change))
    except Exception as error:
        return StateChange(hook.name, where, problem=f"{type(error).__name__}: {error}")
    # Equal data may pickle differently, by which of its strings are one object.
    digest = ascii(change).encode() if containers.is_plain(change) else file.getvalue()
    return StateChange(hook.name, where, file.getvalue(), digest)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Names what the other process has a copy of: pytest's objects, and the plugin's."""

    def __init__(self, file: io.BytesIO, before: Snapshot) -> None:
        super().__init__(file)
        self._places = {id(thing): place for place, thing in before.objects.items()}

    def persistent_id(self, thing: object) -> object:
        if issubclass(type(thing), pytest.Item):
            return "test", key_of(thing)  # type: ignore[arg-type]
        is_state = id(thing) in self._places and not issubclass(type(thing), type)
        return ("place", self._places[id(thing)]) if is_state else None


class _Unpickler(pickle.Unpickler):
    """Puts this process's own copies in their place."""

    def __init__(self, data: bytes, before: Snapshot, session: pytest.Session) -> None:
        super().__init__(io.BytesIO(data))
        self._objects, self._items = before.objects, session.items

    def persistent_load(self, name: tuple[str, Place]) -> object:
        kind, key = name
        if kind == "place":
            return self._objects[key]
        return next(item for item in self._items if key_of(item) == key)
