"""`check --quick` and `--shard`, which narrow down what the other options have selected."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import pytest

from ..report import recorder
from ..report.records import Shard
from . import quick

_FOR_CONTROLLER = "c10d_shard"


def shard_of(ids: Sequence[str], number: int, count: int) -> set[str]:
    """Returns the ids that belong to shard `number` of `count`.

    Neighbours in sorted order are cases of one test and take about as long, so the ids are dealt
    out to the shards in turn.
    """
    return set(sorted(ids)[number - 1 :: count])


class Selection:
    """The plugin that deselects tests for `--quick` and `--shard`.

    Each of xdist's workers deselects for itself.
    """

    def __init__(self, config: pytest.Config, is_quick: bool, shard: Sequence[int] | None) -> None:
        self._config = config
        self._is_quick = is_quick
        self._shard = shard
        if is_quick:
            recorder.of(config).selection = ("--quick", *recorder.of(config).selection)
        if shard:
            # A run that ends before it has collected its tests must still name its shard.
            recorder.of(config).shards = (Shard(shard[0], shard[1], suite=""),)

    # This hook runs after -k, and before --lf, whose few tests must not be dealt out again.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        ids = [item.nodeid for item in items if not self._is_quick or quick.has(item)]
        kept = set(ids)
        if self._shard:
            number, count = self._shard
            kept = shard_of(ids, number, count)
            suite = hashlib.sha256("\n".join(sorted(ids)).encode()).hexdigest()[:12]
            if getattr(self._config.option, "lf", False):
                # The run has only a part of its shard, so a merge must not take it for the whole.
                suite += " --lf"
            shard = Shard(number, count, suite)
            recorder.of(self._config).shards = (shard,)
            getattr(self._config, "workeroutput", {})[_FOR_CONTROLLER] = dataclasses.asdict(shard)
        self._config.hook.pytest_deselected(items=[one for one in items if one.nodeid not in kept])
        items[:] = [item for item in items if item.nodeid in kept]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Records in xdist's controller which shard a worker has run."""
        if fields := getattr(node, "workeroutput", {}).get(_FOR_CONTROLLER):
            recorder.of(self._config).shards = (Shard(**fields),)
