"""What a test that passes may leave behind. The name of each says how it must end."""

import concurrent.futures
import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

pytestmark = [pytest.mark.ranks(2, timeout=60)]
KEPT = []
CALLS = {
    "all_reduce": lambda: dist.all_reduce(torch.full((4,), 100.0), async_op=True),
    "isend": lambda: dist.isend(torch.full((4,), 100.0), 1),
    "irecv": lambda: dist.irecv(torch.ones(4), 1),
    "C++": lambda: functional.all_reduce(torch.full((4,), 100.0), "sum", dist.group.WORLD),
}


def check_the_group_is_clean(world):
    tensor = torch.ones(4)
    dist.all_reduce(tensor)
    for source in (0, 1):
        (dist.send if world.rank == source else dist.recv)(tensor, 1 - world.rank)
    assert tensor.tolist() == [2.0] * 4


@pytest.mark.ranks(isolation="none")
class TestOnOneGroup:
    @pytest.mark.parametrize("call", CALLS)
    def test_unmatched(self, world, call):
        if world.rank == 0:
            KEPT.append(CALLS[call]())

    def test_passed_after_those(self, world):
        check_the_group_is_clean(world)

    @pytest.mark.ranks(diagnose=False)
    def test_passed_on_purpose(self, world):
        if world.rank == 0:
            KEPT.append(CALLS["isend"]())

    def test_passed_after_that(self, world):
        check_the_group_is_clean(world)

    def test_passed_monitored_barrier_with_a_timeout(self, world):
        if world.rank == 0:
            with pytest.raises(RuntimeError, match="Rank 1 failed to pass"):
                dist.monitored_barrier(timeout=timedelta(seconds=2))

    def test_passed_future_with_a_timeout(self, world):
        if world.rank == 0:
            options = dist.AllreduceOptions()
            options.timeout = timedelta(seconds=2)
            with pytest.raises(RuntimeError, match="Timed out"):
                dist.group.WORLD.allreduce([torch.ones(1)], options).get_future().wait()

    def test_passed_after_the_timeouts(self, world):
        check_the_group_is_clean(world)


@pytest.mark.ranks(2, 3, isolation="group")
def test_passed_in_a_pool_that_grows():
    dist.barrier()


@pytest.mark.ranks(4, isolation="group")
def test_unmatched_among_ranks_of_different_ages(world):
    if world.rank < 3:
        KEPT.append(CALLS["all_reduce"]())


@pytest.fixture
def matches_late(world):
    yield
    if world.rank == 1:
        dist.all_reduce(torch.ones(4))
    else:
        KEPT.pop().wait()


def test_passed_though_matched_only_in_teardown(world, matches_late):
    if world.rank == 0:
        KEPT.append(CALLS["all_reduce"]())


def test_passed_making_the_group_again(world):
    for _ in range(3):
        world.destroy_group()
        time.sleep(0.2 * world.rank)
        world.init_group()
        check_the_group_is_clean(world)


class Fragile:
    def __del__(self):
        raise ValueError("in a finalizer")


@pytest.mark.ranks(1, isolation="process", timeout=3)
class TestEndOfProcess:
    def test_cycle(self):
        fragile = Fragile()
        fragile.itself = fragile

    def test_thread_crashes(self):
        threading.Thread(target=lambda: (time.sleep(0.5), os._exit(9))).start()

    def test_thread_never_ends(self):
        def forgotten():
            time.sleep(600)

        threading.Thread(target=lambda: forgotten()).start()

    def test_passed_with_an_idle_executor(self):
        KEPT.append(concurrent.futures.ThreadPoolExecutor())
        KEPT[-1].submit(int).result()
