"""What a subclass declares, and the fixtures that the store tests share."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

import pytest
import torch.distributed as dist

from ... import Backend, KnownFailure, World
from ...marks.gates import unsupported
from . import features
from .team import Team

SHORT = 0.1
"""Seconds, for a timeout that is meant to run out."""
LONG = timedelta(seconds=20)
three_users = pytest.mark.ranks(3)


@pytest.mark.ranks(1, init=False, isolation="group", diagnose=False, timeout=30)
class StoreTests:
    """The base of each topic of store tests."""

    backend = Backend("store", backend="gloo")
    """Labels the tests. Only the test that makes a process group uses gloo."""
    unsupported: Collection[str] = ()
    known_failures: Sequence[KnownFailure] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        features.check_names(cls.__name__, cls.unsupported)

    @pytest.fixture
    def store(self) -> Any:
        """Override this: it runs in every rank, and gives a handle on one new, shared store."""
        pytest.fail(f"{type(self).__name__} must define a fixture named store", pytrace=False)

    @pytest.fixture(autouse=True)
    def _timeout_within_the_deadline(self, store: Any) -> None:
        if not isinstance(store, dist.Store):
            pytest.fail(f"the store fixture gave {store!r}, not a Store", pytrace=False)
        store.set_timeout(LONG)

    @pytest.fixture
    def team(self, world: World, store: Any) -> Team:
        return Team(world, store, threads="processes" in self.unsupported)

    def _has(self, feature: str) -> bool:
        return feature not in self.unsupported

    def _need(self, *needed: str) -> None:
        __tracebackhide__ = True
        for feature in needed:
            if not self._has(feature):
                raise unsupported(f"this store has no {feature}")


def check_value(what: str, got: object, wanted: bytes) -> None:
    """Like assert, without printing or diffing megabytes."""
    __tracebackhide__ = True
    if not isinstance(got, bytes):
        pytest.fail(f"{what}: got {got!r:.60}, wanted bytes")
    if got != wanted:
        pairs = enumerate(zip(got, wanted, strict=False))
        at = next((i for i, (a, b) in pairs if a != b), min(len(got), len(wanted)))
        pytest.fail(
            f"{what}: from byte {at} got {got[at : at + 16]!r}, wanted {wanted[at : at + 16]!r} "
            f"({len(got)} bytes against {len(wanted)})"
        )


def check_usable(store: Any, key: str = "afterwards") -> None:
    store.set(key, "7")
    assert store.get(key) == b"7"
    assert store.add(f"{key}/counter", 2) == 2
