"""Stores with one mistake each."""

import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from pytest_c10d import skip_if_win32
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


class OnAStore(AbstractStoreTest):
    store_class = Sound

    @pytest.fixture
    def store(self, world):
        return self.store_class(str(world.shared_dir / "store"))


def caught_by(test, kind="wrong"):
    def build_in(fault):
        CATCHERS.add(test.partition("[")[0])
        tests = type(fault.__name__, (OnAStore,), {"store_class": fault})
        return pytest.mark.caught_by(AbstractStoreTest, test, kind=kind)(tests)

    return build_in


def as_bytes(value):
    return value.encode() if isinstance(value, str) else value


@caught_by("test_set_get[1]")
class ValueEndsAtNul(Sound):
    def set(self, key, value):
        super().set(key, as_bytes(value).partition(b"\0")[0])


@caught_by("test_set_get[1]")
class EmptyValueCountsAsMissing(Sound):
    def check(self, keys):
        return super().check(keys) and all(map(self.inner.get, keys))


@caught_by("test_large_values[1]")
class LengthHasTwoBytes(Sound):
    def set(self, key, value):
        super().set(key, value[: len(value) % 2**16])


@caught_by("test_odd_keys[1]")
class KeysIgnoreCase(Sound):
    def name(self, key):
        return key.lower()


@caught_by("test_odd_keys[1]")
class LongKeysAreCut(Sound):
    def name(self, key):
        return key[:255]


@caught_by("test_check[1]")
class CheckLooksAtTheFirstKey(Sound):
    def check(self, keys):
        return super().check(keys[:1])


@caught_by("test_add[1]")
class CounterIsAFloat(Sound):
    def add(self, key, amount):
        return int(float(super().add(key, amount)))


@caught_by("test_compare_set[1]")
class ExpectingNothingAlwaysWins(Sound):
    def compare_set(self, key, expected, desired):
        if not expected:
            self.delete_key(key)
        return super().compare_set(key, expected, desired)


@caught_by("test_multi_get[1]")
class MultiGetSortsItsKeys(Sound):
    def multi_get(self, keys):
        return [self.get(key) for key in sorted(keys)]


@caught_by("test_add_is_atomic[3]")
class AddReadsThenWrites(Sound):
    def add(self, key, amount):
        total = amount + (int(self.get(key)) if self.check([key]) else 0)
        self.set(key, str(total))
        return total


@caught_by("test_compare_set_is_atomic[3]")
class CompareSetReadsThenWrites(Sound):
    def compare_set(self, key, expected, desired):
        held = self.get(key) if self.check([key]) else b""
        if held != expected:
            return held
        self.set(key, desired)
        return desired


@caught_by("test_creating_a_key_is_atomic[3]")
class CreatingAKeyChecksThenWrites(Sound):
    swaps = 0

    def compare_set(self, key, expected, desired):
        self.swaps += 1
        if expected or self.check([key]):
            return super().compare_set(key, expected, desired)
        if self.swaps == 10:
            # A loaded machine may never switch users at this point, so it is forced once.
            self.set(f"missed by {self.add('misses', 1)}", "")
            self.wait(["missed by 2"])
        self.set(key, desired)
        return desired


@caught_by("test_set_is_atomic[3]")
class SetEmptiesThenFills(Sound):
    def set(self, key, value):
        super().set(key, b"")
        super().set(key, value)


@caught_by("test_others_see_each_write[3]")
class ReadsAreCached(Sound):
    def __init__(self, path):
        super().__init__(path)
        self.cache = {}

    def set(self, key, value):
        self.cache.pop(key, None)
        super().set(key, value)

    def get(self, key):
        return self.cache.setdefault(key, super().get(key))


@caught_by("test_wait_needs_every_key[3]")
class AnyKeyEndsAWait(Sound):
    def is_ready(self, keys):
        return any(self.check([key]) for key in keys)


@caught_by("test_wait_with_a_timeout[3]", kind="hang")
class WaitIgnoresItsTimeout(Sound):
    def wait(self, keys, timeout=None):
        super().wait(keys)


@caught_by("test_wait_with_a_timeout[3]")
class WaitKeepsItsTimeout(Sound):
    def wait(self, keys, timeout=None):
        self.set_timeout(timeout or self.timeout)
        super().wait(keys)


@caught_by("test_set_timeout[3]")
class TimeoutLosesItsFraction(Sound):
    def wait(self, keys, timeout=None):
        super().wait(keys, timedelta(seconds=(timeout or self.timeout).seconds, microseconds=1))


# Those tests, and no others, on the store without a fault.
TestSound = type(
    "TestSound",
    (OnAStore,),
    {name: None for name in dir(OnAStore) if name.startswith("test") and name not in CATCHERS},
)
