"""The attributes that a subclass of the store tests sets, and the fixtures that the tests share."""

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
"""The length in seconds of a timeout that is meant to run out."""
LONG = timedelta(seconds=20)
three_users = pytest.mark.ranks(3)


@pytest.mark.ranks(1, init=False, isolation="group", diagnose=False, timeout=30)
class StoreTests:
    """The base class of each topic of store tests."""

    backend = Backend("store", backend="gloo")
    """The backend whose name labels the tests. Only the test that makes a group uses its gloo."""
    unsupported: Collection[str] = ()
    """The optional features that the store lacks. A misspelt name is an error.

    - `append`, `barrier`, `clone`, `delete_key`, `list_keys`, `multi_get`, `multi_set`, `num_keys`:
      the method of that name.
    - `queues`: `queue_push`, `queue_pop` and `queue_len`.
    - `processes`: sharing between processes. Without it, three threads share rank 0's store.

    The tests that need a listed feature are skipped, and one test checks that its method raises and
    leaves the store working.
    """
    known_failures: Sequence[KnownFailure] = ()
    """The tests that the store should pass and does not, each as a `KnownFailure`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        features.check_names(cls.__name__, cls.unsupported)

    @pytest.fixture
    def store(self) -> Any:
        """Returns this rank's handle on the store under test. A subclass must override it.

        This fixture runs for each test in each of 1 to 3 ranks, and must give every rank a handle
        on the same new, empty store. It may use other fixtures, and `yield` to clean up. No rank's
        teardown starts until all ranks have finished the test.

        `world.shared_dir` is a folder for the test's ranks. For a store with a server, start the
        server on rank 0, and pass its address to the other ranks through `world.store`.
        """
        pytest.fail(f"{type(self).__name__} must define a fixture named store", pytrace=False)

    @pytest.fixture(autouse=True)
    def _timeout_within_the_deadline(self, store: Any) -> None:
        if not isinstance(store, dist.Store):
            pytest.fail(f"the store fixture gave {store!r}, not a Store", pytrace=False)
        store.set_timeout(LONG)

    @pytest.fixture
    def team(self, world: World, store: Any) -> Team:
        """Returns the processes or threads that use the store at once in the suite's tests."""
        return Team(world, store, threads="processes" in self.unsupported)

    def _has(self, feature: str) -> bool:
        return feature not in self.unsupported

    def _need(self, *needed: str) -> None:
        """Skips the test if the store lacks any of these features."""
        __tracebackhide__ = True
        for feature in needed:
            if not self._has(feature):
                raise unsupported(f"this store has no {feature}")


def check_value(what: str, got: object, wanted: bytes) -> None:
    """Fails the test unless `got` equals `wanted`, without printing or diffing megabytes."""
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
    """Asserts that set, get and add still work on the store."""
    store.set(key, "7")
    assert store.get(key) == b"7"
    assert store.add(f"{key}/counter", 2) == 2
