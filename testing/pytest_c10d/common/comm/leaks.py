"""Tests for leaks, and `check_flat`, which measures what a repeated action leaves behind."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Callable, Iterator

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from ... import World
from .. import calls, peers
from .kit.call import OPERATIONS
from .kit.marks import each, needing
from .kit.party import Party

_WARM_UP = 3
_MIB = 2**20
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# This timeout leaves room for a backend that is slow to make a group.
_many_groups = pytest.mark.ranks(timeout=120)


class LeakTests:
    """Tests that calls and groups leave no descriptors, threads, memory or tensors behind."""

    @_many_groups
    @needing("all_reduce", "subgroups")
    def test_new_group_leaks_nothing(self, world: World) -> None:
        """Descriptors, threads and memory stay flat while groups are made, used and destroyed."""

        def cycle(members: list[int], seed: int) -> None:
            group = world.new_group(members)
            if world.rank in members:
                party = Party(world, members, group)
                party.check(party.call("all_reduce", seed=seed))
                peers.share(world, f"used/{members}/{seed}", "", members)
                dist.destroy_process_group(group)

        # Groups that have nobody to connect to are cheap enough to make by the hundred.
        check_flat(world, "groups of one", 200, lambda seed: cycle([seed % 2], seed))
        check_flat(world, "groups of two", 20, lambda seed: cycle([0, 1], seed))

    @_many_groups
    @pytest.mark.ranks(init=False)
    @needing("all_reduce")
    def test_init_process_group_leaks_nothing(self, world: World) -> None:
        """Descriptors, threads and memory stay flat while default groups come and go."""
        party = Party(world)

        def cycle(seed: int) -> None:
            world.init_group(store=dist.PrefixStore(f"cycle {seed}", world.store))
            party.check(party.call("all_reduce", seed=seed))
            party.share()
            world.destroy_group()

        check_flat(world, "default groups", 20, cycle)

    @each(OPERATIONS)
    def test_calls_leak_nothing(self, world: World, operation: str) -> None:
        """Calls that are over hold no tensors, and repeating them opens nothing new."""
        party = Party(world)
        count = 24
        party.check(party.call(operation))
        storages = []

        def cycle(seed: int) -> None:
            exchange = party.prepare(party.call(operation, async_op=bool(seed % 2), seed=seed))
            exchange.finish()
            exchange.check()
            storages.append([StorageWeakRef(t.untyped_storage()) for t in exchange.tensors()])

        def held() -> int:
            return sum(not all(storage.expired() for storage in one) for one in storages)

        check_flat(world, f"calls of {operation}", count, cycle)
        # A backend may keep its last few calls, and let go of the rest from another thread.
        if not _settles(lambda: held() < count // 3):
            raise AssertionError(f"{held()} finished calls of {operation} still hold tensors")

    @each([name for name in calls.NAMES if name != "barrier"], "float32")
    def test_changing_lengths_leak_nothing(self, world: World, operation: str) -> None:
        """The backend does not keep a buffer for each length that a call has had."""

        def cycle(seed: int) -> None:
            # The lengths shrink, so that a single buffer that grows to the longest is no leak.
            calls.complete(operation, world, length=_MIB // 2 - 64 * seed)

        check_flat(world, f"calls of {operation}, on about 2 MiB", 44, cycle)

    @needing("all_reduce", "float32")
    def test_all_reduce_leaks_no_memory(self, world: World) -> None:
        """An `all_reduce` that is over keeps no copy of its tensor."""
        tensor = torch.zeros(_MIB // 2, device=world.device)
        check_flat(world, "calls on 2 MiB", 48, lambda _: dist.all_reduce(tensor))


def check_flat(world: World, what: str, cycles: int, cycle: Callable[[int], object]) -> None:
    """Checks that descriptors, threads and memory stay flat over `cycles` runs of `cycle`.

    `cycle` gets a new seed each time. A few more runs come first as a warm-up, and are not
    measured. `what` names the runs in the failure's message.
    """
    __tracebackhide__ = True
    with _keeping_no_spare_memory():
        for seed in range(_WARM_UP):
            cycle(seed)
        before = _usage(world)
        for seed in range(_WARM_UP, _WARM_UP + cycles):
            cycle(seed)
    allowed = {"descriptors": 8, "threads": 8, "MiB of memory": 64, "MiB of device memory": 8}

    def excess() -> dict[str, int]:
        growth = {name: now - before[name] for name, now in _usage(world).items()}
        return {name: grown for name, grown in growth.items() if grown > allowed[name]}

    if not _settles(lambda: not excess()):
        raise AssertionError(f"{cycles} {what} left this behind on rank {world.rank}: {excess()}")


def _settles(condition: Callable[[], bool]) -> bool:
    """Tells whether the condition holds now, or soon after a garbage collection."""
    if condition():
        return True
    gc.collect()
    return peers.soon(condition, 0.5)


def _return_freed_memory() -> None:
    """Has glibc give freed memory back to the system.

    glibc keeps freed blocks resident when other blocks lie above them, which looks like a leak.
    """
    _call_glibc("malloc_trim", 0)


@contextlib.contextmanager
def _keeping_no_spare_memory() -> Iterator[None]:
    """Has glibc give large blocks back as soon as they are freed, until the block ends.

    It would otherwise keep up to 64 MiB for each thread, which `malloc_trim` does not return.
    """
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, _MIB // 8)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, _MIB // 8)
    try:
        yield
    finally:
        # The old thresholds cannot be read. These are the ones that glibc would grow to by itself.
        _call_glibc("mallopt", _M_MMAP_THRESHOLD, 32 * _MIB)
        _call_glibc("mallopt", _M_TRIM_THRESHOLD, 64 * _MIB)


def _call_glibc(name: str, *args: int) -> None:
    """Calls a function of glibc, and does nothing where the C library has no such function."""
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*args)


def _usage(world: World) -> dict[str, int]:
    """Returns how many threads and descriptors this process has, and how much memory."""
    _return_freed_memory()
    process = psutil.Process()
    usage = {"threads": process.num_threads(), "MiB of memory": process.memory_info().rss // _MIB}
    if sys.platform == "win32":
        usage["descriptors"] = process.num_handles()
    else:
        usage["descriptors"] = process.num_fds()
    if allocated := getattr(torch.get_device_module(world.device), "memory_allocated", None):
        usage["MiB of device memory"] = allocated() // _MIB
    return usage
