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
    """Neighbours in sorted order are cases of one test, and cost alike. So they are dealt out."""
    return set(sorted(ids)[number - 1 :: count])


class Selection:
    """The plugin that deselects. Each of xdist's workers does so for itself."""

    def __init__(self, config: pytest.Config, is_quick: bool, shard: Sequence[int] | None) -> None:
        self._config, self._is_quick, self._shard = config, is_quick, shard
        if is_quick:
            recorder.of(config).selection = ("--quick", *recorder.of(config).selection)
        if shard:
            # For a run that ends before it has collected.
            recorder.of(config).shards = (Shard(shard[0], shard[1], suite=""),)

    # After -k, and before --lf, whose few tests must not be dealt out again.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        ids = [item.nodeid for item in items if not self._is_quick or quick.has(item)]
        kept = set(ids)
        if self._shard:
            number, count = self._shard
            kept = shard_of(ids, number, count)
            suite = hashlib.sha256("\n".join(sorted(ids)).encode()).hexdigest()[:12]
            if getattr(self._config.option, "lf", False):
                # It has only a part of its shard, so it cannot stand for that in a merge.
                suite += " --lf"
            recorder.of(self._config).shards = (shard := Shard(number, count, suite),)
            getattr(self._config, "workeroutput", {})[_FOR_CONTROLLER] = dataclasses.asdict(shard)
        self._config.hook.pytest_deselected(items=[one for one in items if one.nodeid not in kept])
        items[:] = [item for item in items if item.nodeid in kept]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if fields := getattr(node, "workeroutput", {}).get(_FOR_CONTROLLER):
            recorder.of(self._config).shards = (Shard(**fields),)
