"""The store tests, on each of torch's stores."""

import pytest
import torch.distributed as dist

from pytest_c10d import KnownFailure, skip_if_win32
from pytest_c10d.common import AbstractStoreTest, loopback

pytestmark = pytest.mark.ranks(env=loopback.NO_DNS)

SEEN = ("2.10", "2.13", "2.16")
FILE_DEFECTS = (
    KnownFailure(
        "test_append_of_the_same_value",
        "append is lost when the key already holds exactly that value",
        torch=SEEN,
    ),
    KnownFailure(
        "test_delete_key_that_is_missing", "FileStore.delete_key always returns True", torch=SEEN
    ),
)
ADD_TO_TEXT = KnownFailure(
    "test_add_to_text",
    "the server drops a client that adds to a value which is no number",
    kind="error",
    torch=SEEN,
)
HUGE_VALUE = KnownFailure(
    "test_huge_value",
    "the libuv server drops a client that sets a value of over 8 MiB",
    kind="error",
    torch=SEEN,
)
PREFIXED_BARRIER = KnownFailure(
    "test_barrier_with_the_stores_timeout",
    "PrefixStore.barrier ignores the timeout given to set_timeout",
    kind="hang",
    torch="2.13",
    fixed_in="2.16",
)


def file_store(world):
    return dist.FileStore(str(world.shared_dir / "store"), world.size)


def tcp_store(world, *, use_libuv):
    if world.rank != 0:
        return dist.TCPStore(loopback.HOST, int(world.store.get("port")), use_libuv=use_libuv)
    server = loopback.serve(use_libuv=use_libuv)
    world.store.set("port", str(server.port))
    return server


class TestFileStore(AbstractStoreTest):
    unsupported = ("queues",)
    known_failures = (
        *FILE_DEFECTS,
        KnownFailure(
            "test_list_keys_shows_only_real_keys",
            "FileStore lists its own reference count, as 'efcount/'",
            torch=SEEN,
        ),
    )

    @pytest.fixture
    def store(self, world):
        return file_store(world)


@skip_if_win32("torch has no HashStore there")
class TestHashStore(AbstractStoreTest):
    unsupported = ("processes",)
    known_failures = (
        KnownFailure(
            "test_write_wakes_every_waiter[*-add]",
            "HashStore.add wakes no waiter",
            kind="hang",
            torch=SEEN,
        ),
    )

    @pytest.fixture
    def store(self):
        return dist.HashStore()


@skip_if_win32("torch is built without libuv there")
class TestTCPStore(AbstractStoreTest):
    known_failures = (ADD_TO_TEXT, HUGE_VALUE)

    @pytest.fixture
    def store(self, world):
        return tcp_store(world, use_libuv=True)


@skip_if_win32(loopback.NOT_ON_WINDOWS)
@pytest.mark.exhaustive
class TestLegacyTCPStore(AbstractStoreTest):
    unsupported = ("queues",)
    known_failures = (
        ADD_TO_TEXT,
        KnownFailure(
            "test_write_wakes_every_waiter[*-compare_set]",
            "on the server without libuv, compare_set wakes no waiter",
            kind="hang",
            torch=("2.10", "2.13"),
        ),
    )

    @pytest.fixture
    def store(self, world, legacy_server):
        return tcp_store(world, use_libuv=False)


class TestPrefixedFileStore(AbstractStoreTest):
    unsupported = ("queues",)
    known_failures = (*FILE_DEFECTS, PREFIXED_BARRIER)

    @pytest.fixture
    def store(self, world):
        return dist.PrefixStore("outer", file_store(world))


@skip_if_win32("torch is built without libuv there")
@pytest.mark.exhaustive
class TestPrefixedTCPStore(AbstractStoreTest):
    known_failures = (ADD_TO_TEXT, HUGE_VALUE, PREFIXED_BARRIER)

    @pytest.fixture
    def store(self, world):
        return dist.PrefixStore("outer", tcp_store(world, use_libuv=True))
