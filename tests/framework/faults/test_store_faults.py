"""Stores with one mistake each, and the test that catches it.

Each is a strict known failure of that test alone, so a fault that gets through fails the run.
"""

import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from pytest_c10d import KnownFailure, skip_if_win32
from pytest_c10d.common import AbstractStoreTest

pytestmark = skip_if_win32("every failure costs new ranks, which are slow to start there")

CATCHERS = set()


class Sound(dist.Store):
    """Passes each call on to a FileStore."""

    def __init__(self, path):
        super().__init__()
        self.inner = dist.FileStore(path)

    def name(self, key):
        return key

    def set(self, key, value):
        self.inner.set(self.name(key), value)

    def get(self, key):
        self.wait([key])
        return self.inner.get(self.name(key))

    def add(self, key, amount):
        return self.inner.add(self.name(key), amount)

    def compare_set(self, key, expected, desired):
        return self.inner.compare_set(self.name(key), expected, desired)

    def check(self, keys):
        return self.inner.check([self.name(key) for key in keys])

    def delete_key(self, key):
        return self.inner.delete_key(self.name(key))

    def is_ready(self, keys):
        return self.check(keys)

    def wait(self, keys, timeout=None):
        end = time.monotonic() + (timeout or self.timeout).total_seconds()
        while not self.is_ready(keys):
            if time.monotonic() > end:
                raise dist.DistStoreError("timed out")
            time.sleep(0.005)


def add_test_class(store_class, tests, known_failures=()):
    @pytest.fixture
    def store(self, world):
        return store_class(str(world.shared_dir / "store"))

    names = {test.partition("[")[0] for test in tests}
    hidden = {n: None for n in dir(AbstractStoreTest) if n.startswith("test") and n not in names}
    name = f"Test{store_class.__name__}"
    members = {**hidden, "store": store, "known_failures": known_failures, "__module__": __name__}
    globals()[name] = type(name, (AbstractStoreTest,), members)


def caught_by(test):
    def register(fault):
        CATCHERS.add(test)
        add_test_class(fault, [test], [KnownFailure(test, f"seeded fault {fault.__name__}")])
        return fault

    return register


def as_bytes(value):
    return value.encode() if isinstance(value, str) else value


@caught_by("test_set_get")
class ValueEndsAtNul(Sound):
    def set(self, key, value):
        super().set(key, as_bytes(value).partition(b"\0")[0])


@caught_by("test_set_get")
class EmptyValueCountsAsMissing(Sound):
    def check(self, keys):
        return super().check(keys) and all(map(self.inner.get, keys))


@caught_by("test_large_values")
class LengthHasTwoBytes(Sound):
    def set(self, key, value):
        super().set(key, value[: len(value) % 2**16])


@caught_by("test_odd_keys")
class KeysIgnoreCase(Sound):
    def name(self, key):
        return key.lower()


@caught_by("test_odd_keys")
class LongKeysAreCut(Sound):
    def name(self, key):
        return key[:255]


@caught_by("test_check")
class CheckLooksAtTheFirstKey(Sound):
    def check(self, keys):
        return super().check(keys[:1])


@caught_by("test_add")
class CounterIsAFloat(Sound):
    def add(self, key, amount):
        return int(float(super().add(key, amount)))


@caught_by("test_compare_set")
class ExpectingNothingAlwaysWins(Sound):
    def compare_set(self, key, expected, desired):
        if not expected:
            self.delete_key(key)
        return super().compare_set(key, expected, desired)


@caught_by("test_multi_get")
class MultiGetSortsItsKeys(Sound):
    def multi_get(self, keys):
        return [self.get(key) for key in sorted(keys)]


@caught_by("test_add_is_atomic")
class AddReadsThenWrites(Sound):
    def add(self, key, amount):
        total = amount + (int(self.get(key)) if self.check([key]) else 0)
        self.set(key, str(total))
        return total


@caught_by("test_compare_set_is_atomic")
class CompareSetReadsThenWrites(Sound):
    def compare_set(self, key, expected, desired):
        held = self.get(key) if self.check([key]) else b""
        if held != expected:
            return held
        self.set(key, desired)
        return desired


@caught_by("test_set_is_atomic")
class SetEmptiesThenFills(Sound):
    def set(self, key, value):
        super().set(key, b"")
        super().set(key, value)


@caught_by("test_others_see_each_write")
class ReadsAreCached(Sound):
    def __init__(self, path):
        super().__init__(path)
        self.cache = {}

    def set(self, key, value):
        self.cache.pop(key, None)
        super().set(key, value)

    def get(self, key):
        return self.cache.setdefault(key, super().get(key))


@caught_by("test_wait_needs_every_key")
class AnyKeyEndsAWait(Sound):
    def is_ready(self, keys):
        return any(self.check([key]) for key in keys)


@caught_by("test_wait_with_a_timeout")
class WaitIgnoresItsTimeout(Sound):
    def wait(self, keys, timeout=None):
        super().wait(keys)


@caught_by("test_wait_with_a_timeout")
class WaitKeepsItsTimeout(Sound):
    def wait(self, keys, timeout=None):
        self.set_timeout(timeout or self.timeout)
        super().wait(keys)


@caught_by("test_set_timeout")
class TimeoutLosesItsFraction(Sound):
    def wait(self, keys, timeout=None):
        super().wait(keys, timedelta(seconds=(timeout or self.timeout).seconds, microseconds=1))


add_test_class(Sound, CATCHERS)
