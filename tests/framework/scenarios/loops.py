"""The bugs of real training loops. Each test has a healthy twin, in which `bug` is false."""

import concurrent.futures
import logging.handlers
import multiprocessing.pool
import queue
import threading
import time

import pytest
import torch
import torch._dynamo  # It takes seconds, which are no part of any test.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

pytestmark = pytest.mark.ranks(2, timeout=100)


@pytest.fixture(params=["bug", "twin"])
def bug(request):
    return request.param == "bug"


@pytest.fixture
def alone(world, bug):
    """Whether this rank does what, with the bug, only rank 0 does."""
    return world.rank == 0 or not bug


def with_buffers():
    return DDP(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))


def train(model, steps):
    for _ in range(steps):
        model(torch.randn(3, 4)).sum().backward()


def test_step_then_small_sum(alone):
    train(DDP(nn.Linear(4, 4)), 3 + alone)
    dist.all_reduce(torch.tensor(1.0))


def test_step_then_large_sum(alone):
    train(DDP(nn.Linear(4, 4)), 3 + alone)
    dist.all_reduce(torch.ones(1000))


def test_steps_with_buffers(alone):
    train(with_buffers(), 3 + alone)
    dist.barrier()


def test_loader_and_bars(alone):
    import rich.progress
    import tqdm

    model = DDP(nn.Linear(4, 4))
    loader = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=2, num_workers=1)
    for step, batch in enumerate(rich.progress.track(tqdm.tqdm(loader), total=4)):
        if alone or step != 2:
            model(batch).sum().backward()


def test_idle_workers(alone):
    listener = logging.handlers.QueueListener(queue.Queue(), logging.NullHandler())
    listener.start()
    try:
        with (
            concurrent.futures.ThreadPoolExecutor() as executor,
            multiprocessing.pool.ThreadPool(1) as pool,
        ):
            assert executor.submit(abs, -1).result() == pool.apply(abs, [1])
            if alone:
                dist.all_reduce(torch.ones(1))
            dist.barrier()
    finally:
        listener.stop()


def test_validation(alone):
    model = with_buffers()
    train(model, 2)
    model.train(not alone)
    if alone:
        train(model, 1)
    dist.barrier()


def test_sample_in_training_mode(alone):
    model = with_buffers()
    train(model, 2)
    if alone:
        with torch.no_grad():
            model(torch.randn(3, 4))


def test_wrapped_alone(alone):
    if alone:
        DDP(nn.Linear(4, 4))


def sharded():
    return distribute_tensor(torch.ones(4, 4), init_device_mesh("cpu", (2,)), [Shard(0)])


def test_full_tensor(alone):
    tensor = sharded()
    if alone:
        tensor.full_tensor().sum().item()
    dist.barrier()


def test_redistribute(alone):
    tensor = sharded()
    if alone:
        tensor.redistribute(placements=[Replicate()])
    dist.all_reduce(torch.ones(1))


def test_state_dict(alone):
    model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    if alone:
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def test_functional(world, alone):
    if world.rank == 0:
        functional.all_reduce(torch.ones(8), "sum", dist.group.WORLD).wait()
    else:
        dist.all_reduce(torch.ones(8 if alone else 2))


@pytest.mark.ranks(torchrun_env=True, init=False)
def test_accelerate(alone):
    from accelerate import PartialState
    from accelerate.utils import gather

    assert PartialState(cpu=True).num_processes == 2
    if alone:
        gather(torch.ones(1))


def transfer(world, sent, buffer, batched=False):
    call, tensor = (dist.irecv, buffer) if world.rank else (dist.isend, sent)
    if batched:
        dist.batch_isend_irecv([dist.P2POp(call, tensor, 1 - world.rank)])[0].wait()
    else:
        call(tensor, 1 - world.rank).wait()


def test_other_dtype(world, bug):
    transfer(world, torch.ones(4, dtype=torch.bfloat16 if bug else None), torch.ones(2, 2))


def test_small_buffer(world, bug):
    transfer(world, torch.ones(8), torch.ones(4 if bug else 8))


def test_small_buffer_in_a_batch(world, bug):
    transfer(world, torch.ones(8), torch.ones(4 if bug else 8), batched=True)


@pytest.mark.filterwarnings("error")
def test_large_buffer_as_an_error(world, bug):
    transfer(world, torch.ones(4), torch.ones(8 if bug else 4))


def test_pipeline(world, bug):
    schedule = ScheduleGPipe(PipelineStage(nn.Linear(4, 4), world.rank, 2, world.device), 3)
    schedule.step(*[] if world.rank else [torch.randn(8 if bug else 9, 4)])


@pytest.mark.ranks(4)
def test_members(world, bug):
    lists = [ranks for ranks in ([0, 3], [1, 2]) if world.rank in ranks or not bug]
    groups = [dist.new_group(ranks) for ranks in lists]
    dist.all_reduce(torch.ones(1), group=groups[-1 if world.rank in (1, 2) else 0])
    dist.barrier()


def start_again(world, members):
    world.destroy_group()
    if world.rank in members:
        store = dist.PrefixStore(str(members), world.store)
        rank = members.index(world.rank)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=len(members))


@pytest.mark.ranks(4)
def test_smaller_world(world, alone):
    start_again(world, [0, 1])
    if alone and world.rank < 2:
        dist.barrier()


@pytest.mark.ranks(4)
def test_two_worlds(world, bug):
    start_again(world, [3, 1] if world.rank % 2 else [0, 2])
    group = dist.new_group([0, 1])
    dist.broadcast(torch.ones(1), dist.get_rank() if bug and world.rank % 2 else 0, group)


@pytest.mark.ranks(10)
def test_large_world(world, bug):
    if world.rank < 9 or not bug:
        dist.barrier()


@pytest.mark.ranks(timeout=3)
def test_thread_of_the_tests(world, bug):
    done = threading.Event()
    threading.Thread(target=lambda: done.wait(), name="prefetch", daemon=True).start()
    try:
        if world.rank == 0 or not bug:
            dist.barrier()
        time.sleep(600 * bug)
    finally:
        done.set()
