"""Tests that measure their own rank, and report through `record_property`."""

import time

import psutil
import pytest
import torch
import torch.distributed as dist
from work import SIZE, all_reduce

LOOP_CALLS = 500

pytestmark = pytest.mark.ranks(SIZE, timeout=3000)


def test_private_memory(world, record_property):
    all_reduce(world.rank)
    record_property("private", psutil.Process().memory_full_info().uss)


# Run with --c10d-diagnose=off. The two kinds take turns, so that noise falls on both.
@pytest.mark.parametrize(
    "traced", [False, pytest.param(True, marks=pytest.mark.ranks(diagnose=True))] * 100
)
def test_loop(world, record_property, traced):
    tensor = torch.ones(4)
    dist.barrier()
    begun = time.perf_counter()
    for _ in range(LOOP_CALLS):
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    if world.rank == 0:
        seconds = (time.perf_counter() - begun) / LOOP_CALLS
        record_property("traced" if traced else "plain", seconds)


def test_long_run(world, record_property):
    # Most calls are on a group of one, or a million would take a quarter of an hour.
    alone = [dist.new_group([rank]) for rank in range(world.size)][world.rank]
    calls = [(torch.ones(4), dist.ReduceOp.MAX, group) for group in [None, *[alone] * 49]]
    # The rank, and above its server and that one's keeper, the controller.
    processes = [psutil.Process(), psutil.Process().parents()[2]]
    for made in range(50, 1_000_001, 50):
        for work in [dist.all_reduce(*call, async_op=True) for call in calls]:
            work.wait()
        if made in (100_000, 1_000_000) and world.rank == 0:
            record_property("resident", sum(process.memory_info().rss for process in processes))


@pytest.mark.parametrize("calls", [10_000, 100_000])
@pytest.mark.ranks(rules="nccl")
def test_under_the_rules(world, calls):
    tensor = torch.ones(4)
    for _ in range(calls // 2):
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        (dist.recv if world.rank else dist.send)(tensor, 1 - world.rank)
