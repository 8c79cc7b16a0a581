"""NCCL among CUDA's contexts, threads, caches and graphs."""

import time

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import NCCL, requires_nccl, skip_if_rocm
from pytest_c10d.common.blocking import BackgroundCall
from pytest_c10d.common.compare import assert_values

pytestmark = [requires_nccl, pytest.mark.ranks(2, backend=NCCL)]
own_processes = pytest.mark.ranks(isolation="process")


def devices_with_a_context():
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]


@own_processes
def test_no_context_on_another_gpu(world, check_all_reduce):
    check_all_reduce()
    dist.barrier(device_ids=[world.device.index])
    world.destroy_group()
    assert devices_with_a_context() == [world.device.index]


@own_processes
def test_side_thread_makes_no_context_on_another_gpu(world, check_all_reduce):
    """The thread never selects a device, so its current one is GPU 0."""
    check_all_reduce()
    tensor = torch.tensor([world.rank + 3], device=world.device)
    BackgroundCall("all_reduce", lambda: dist.all_reduce(tensor)).result(60)
    torch.cuda.synchronize(world.device)
    assert tensor.tolist() == [7]
    assert devices_with_a_context() == [world.device.index]


@own_processes
def test_deterministic_mode(check_all_reduce):
    torch.use_deterministic_algorithms(True)
    check_all_reduce()


def check_replays(world, check_all_reduce, collective):
    """Capturing runs nothing, and each replay sums what the tensor holds by then."""
    check_all_reduce()
    values = torch.arange(1, 1032, device=world.device)
    tensor = values.clone()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            collective(tensor)
        assert_values(tensor, values, "capture")
        for replay in range(1, 4):
            tensor.copy_(values * replay * 10**world.rank)
            graph.replay()
            assert_values(tensor, values * replay * 11, f"replay {replay}")
    finally:
        # NCCL does not let go of a communicator while a graph refers to it.
        graph.reset()


def test_graph_replays_all_reduce(world, check_all_reduce):
    check_replays(world, check_all_reduce, dist.all_reduce)


def test_graph_replays_work_on_a_stream_forked_inside_the_capture(world, check_all_reduce):
    side = torch.cuda.Stream()

    def on_side_stream(tensor):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            dist.all_reduce(tensor, async_op=True).wait()
        torch.cuda.current_stream().wait_stream(side)

    check_replays(world, check_all_reduce, on_side_stream)


@skip_if_rocm("the watchdog's event queries end a capture there")
def test_watchdog_does_not_disturb_a_capture(world, check_all_reduce):
    def slowly(tensor):
        dist.all_reduce(tensor)
        # Several of the watchdog's rounds, which come every 100 ms.
        time.sleep(0.35)

    for _ in range(3):
        check_replays(world, check_all_reduce, slowly)
