"""A rank's side: reports changes to the state that the `pytest_sessionfinish` hooks read."""

import functools
import os
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import pytest

from .._compat import pytest_api, syrupy_api
from ..protocol.reports import Gathered, StateChange
from . import finish_hooks
from .imprints import Imprint


class Sender:
    """Tells which of the hooks' variables have changed since the rank collected its tests."""

    _changes: tuple[StateChange, ...] = ()

    def __init__(self, session: pytest.Session) -> None:
        self._config = config = session.config
        self._process = os.urandom(8).hex()
        self._hooks = finish_hooks.of(session)
        self._has_listeners = bool(finish_hooks.listeners(config))
        self._item: pytest.Item | None = None
        self._counts_hooks = False
        self._at_first = self._imprints(None)
        self._touched: dict[tuple[str, str], str] = {}
        """For each hook and place, the last test whose own code or fixtures have changed it."""
        self._on_items: set[tuple[str, str]] = set()
        finish_hooks.leave_the_end_to_others(config, self._hooks, hands_over=True)
        if self._hooks:
            pytest_api.around_fixtures(session, self._minding)

    def begin(self, item: pytest.Item, *, is_a_test: bool) -> None:
        """Begins to watch an item. Call it before each item runs.

        Changes that hooks make are reported only once an item `is_a_test`, since the controller
        runs the hooks only of a marked test.
        """
        self._item = item
        self._counts_hooks |= is_a_test
        if self._hooks and "runtest" not in vars(item):
            vars(item)["runtest"] = self._minding(item.runtest)

    def take(self) -> Gathered | None:
        """Returns what the controller must be told, or None if there is nothing.

        Call it after a test, or before the rank's session ends. It also drops, in this rank, the
        hooks whose state has changed.
        """
        snapshots = syrupy_api.hand_over(self._config)
        if not (self._hooks or self._has_listeners or snapshots):
            return None
        self._changes = tuple(
            StateChange(key[0], key[1], self._touched.get(key, ""))
            for key in sorted(_differences(self._at_first, self._imprints(None)) | self._on_items)
            if key in self._touched or self._counts_hooks
        )
        changed = {change.hook for change in self._changes}
        partial = [hook.plugin for hook in self._hooks if hook.name in changed]
        pytest_api.drop_session_end(self._config, lambda one: any(one is it for it in partial))
        return Gathered(self._process, self._changes, snapshots)

    def take_last(self) -> Gathered | None:
        """Returns the rank's last report, with `config.workeroutput`, once the session has ended.

        Returns None if no plugin listens for that output.
        """
        if not self._has_listeners:
            return None
        output = {"exitstatus": 0, **getattr(self._config, "workeroutput", {})}
        return Gathered(self._process, self._changes, worker_output=pickle.dumps(output))

    def _minding(self, run: Callable[..., object]) -> Callable[..., object]:
        """Wraps a function, so that the current test is named for any variable that it changes."""

        @functools.wraps(run)
        def minded(*args: Any) -> object:
            __tracebackhide__ = True
            item = self._item
            before = self._imprints(item)
            try:
                return run(*args)
            finally:
                changed = _differences(before, self._imprints(item))
                self._touched |= dict.fromkeys(changed, item.nodeid if item else "")
                self._on_items.update(key for key in changed if key[1].startswith("item > "))

        return minded

    def _imprints(self, item: pytest.Item | None) -> dict[tuple[str, str], Imprint]:
        return {
            (hook.name, place): imprint
            for hook in self._hooks
            for place, imprint in hook.imprints(item).items()
        }


def _differences(before: Mapping[Any, Imprint], now: Mapping[Any, Imprint]) -> set[Any]:
    return {key for key in before.keys() | now.keys() if before.get(key) != now.get(key)}
