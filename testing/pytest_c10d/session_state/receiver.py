"""The controller's side: refuses hooks whose state has changed in a rank, and tells listeners."""

import pickle
import traceback
from collections.abc import Iterable
from typing import Any

import pytest

from .._compat import pytest_api, syrupy_api
from ..protocol.reports import Gathered, StateChange
from . import finish_hooks
from .imprints import Imprint

_HOW = (
    "That hook would go by a part of the run, so it will not be called. Hand the state over as "
    "under xdist: put it in config.workeroutput in the ranks, and take it from node.workeroutput "
    "in a pytest_testnodedown. Or gather it in a shared_fixture."
)


class Receiver:
    """Gathers what the ranks report about the session's hooks, and acts on it.

    It is made once the controller has collected its tests.
    """

    def __init__(self, session: pytest.Session) -> None:
        self._config = session.config
        self._hooks = {hook.name: hook for hook in finish_hooks.of(session)}
        self._ranks: dict[str, Gathered] = {}
        self._snapshots: list[dict[str, Any]] = []
        self._before: dict[tuple[str, str], Imprint] | None = None
        self._changed_here: set[tuple[str, str]] = set()
        """The hooks and places that also change in the controller while a ranked test runs.

        Only hooks can have changed them, since the test's own code runs in the ranks.
        """

    def hear(self, gathered: Gathered) -> None:
        """Keeps a rank's report, in place of that rank's earlier one. Snapshots add up instead."""
        if gathered.snapshots:
            self._snapshots.append(gathered.snapshots)
        self._ranks[gathered.process] = gathered._replace(snapshots=None)

    def begin_test(self, *, is_ranked: bool) -> None:
        """Notes what has changed in the controller during the last test, if it was ranked."""
        if is_ranked or self._before is not None:
            now = self._imprints()
            if self._before is not None:
                self._changed_here.update(key for key in now if now[key] != self._before.get(key))
            self._before = now if is_ranked else None

    def settle(self) -> list[str]:
        """Acts on the ranks' reports so far, and returns a message for each problem."""
        self.begin_test(is_ranked=False)
        ranks = self._ranks
        self._ranks = {}
        syrupy_api.take_in(self._config, self._snapshots)
        self._snapshots.clear()
        changes = (change for rank in ranks.values() for change in rank.changes)
        lost = (one for one in changes if one.test or one[:2] not in self._changed_here)
        problems = list(map(self._refuse, {one.hook: one for one in lost}.values()))
        outputs = [rank.worker_output for rank in ranks.values()]
        if not finish_hooks.listeners(self._config):
            return problems
        if hasattr(self._config, "workeroutput"):
            # This process is a worker of xdist, so the listeners that count are in xdist's own
            # controller.
            self._config.workeroutput.setdefault("c10d_ranks", []).extend(outputs)
            return problems
        try:
            tell_listeners(self._config, outputs)
        except Exception:
            problems.append(f"A pytest_testnodedown failed for a rank:\n{traceback.format_exc()}")
        return problems

    def _refuse(self, change: StateChange) -> str:
        """Drops the hook that reads a changed variable, and returns the message that says why."""
        if hook := self._hooks.get(change.hook):
            pytest_api.drop_session_end(self._config, lambda plugin: plugin is hook.plugin)
        return (
            f"The pytest_sessionfinish of {change.hook} reads {change.place}, which "
            f"{change.test or 'a hook'} has changed in a rank.\n{_HOW}"
        )

    def _imprints(self) -> dict[tuple[str, str], Imprint]:
        return {
            (name, place): Imprint(value)
            for name, hook in self._hooks.items()
            for place, value in hook.variables().items()
            if (name, place) not in self._changed_here
        }


def tell_listeners(config: pytest.Config, outputs: Iterable[bytes | None]) -> None:
    """Calls `pytest_testnodedown` for each rank.

    A rank that was lost has no output, as in xdist.
    """
    listeners = finish_hooks.listeners(config)
    others = [one for one in config.pluginmanager.get_plugins() if one not in listeners]
    hook = config.pluginmanager.subset_hook_caller("pytest_testnodedown", others)
    for output in outputs:
        node = pytest_api.stand_in_for_a_worker(config)
        if output:
            node.workeroutput = pickle.loads(output)
        hook(node=node, error=None if output else "The rank was lost before its session ended")
