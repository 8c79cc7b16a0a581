"""Code that is right on NCCL, however it looks."""

import functools

import pytest
import torch
import torch._dynamo  # It takes seconds, which are no part of any test.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.flop_counter import FlopCounterMode

from pytest_c10d.backends import machine

pytestmark = pytest.mark.ranks(2, timeout=200, rules="nccl")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


def train(model, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def own_hook(state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])


@pytest.mark.parametrize("hook", ["none", "fp16", "powersgd", "own"])
def test_ddp(hook):
    model = DDP(network(), gradient_as_bucket_view=True, find_unused_parameters=hook == "none")
    if hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif hook != "none":
        model.register_comm_hook(
            None, own_hook if hook == "own" else default_hooks.fp16_compress_hook
        )
    train(model, 4)


def test_ddp_join(world):
    model = DDP(nn.Sequential(network(), nn.BatchNorm1d(8)))
    with model.join():
        train(model, 2 + 2 * world.rank)


def test_zero():
    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    train(model, optimizer=optimizer)
    optimizer.consolidate_state_dict()


def sharded(mesh):
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def test_fsdp_and_checkpoint(world):
    model = sharded(init_device_mesh("cpu", (2,)))
    train(model)
    model[0].unshard(async_op=True).wait()
    model[0].reshard()
    checkpoint.save(model.state_dict(), checkpoint_id=world.shared_dir)
    checkpoint.load(model.state_dict(), checkpoint_id=world.shared_dir)


def test_async_save_while_training(world):
    training = dist.new_group()
    if world.rank == 0:
        work = dist.all_reduce(torch.ones(1), group=training, async_op=True)
    saved = checkpoint.async_save({"w": torch.ones(4)}, checkpoint_id=world.shared_dir)
    saved.result()
    (dist.all_reduce(torch.ones(1), group=training, async_op=True) if world.rank else work).wait()


def test_objects_on_a_group_with_a_backend_for_the_cpu(world):
    mixed = dist.new_group(backend="cpu:gloo,cuda:gloo")
    if world.rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
    dist.broadcast_object_list([1], 0, mixed)
    (dist.all_reduce(torch.ones(1), async_op=True) if world.rank else work).wait()
    if machine.release() >= (2, 14):
        dist.monitored_barrier(mixed)


@pytest.mark.ranks(4)
def test_hybrid_sharding():
    train(sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))))


@pytest.mark.ranks(4)
def test_tensor_parallel_with_fsdp():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    train(
        fully_shard(parallel.parallelize_module(network(), mesh["tensor"], plan), mesh=mesh["data"])
    )


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "name",
    ["GPipe", "1F1B", "LoopedBFS", "Interleaved1F1B", "InterleavedZeroBubble"]
    # That of torch 2.10 sends to its own rank, which gloo cannot do.
    + ["ZBVZeroBubble"] * (machine.release() > (2, 10)),
)
def test_pipeline(world, name):
    numbers = [world.rank, 5 - world.rank if name.startswith("ZBV") else world.rank + 3]
    numbers = numbers[:1] if name in ("GPipe", "1F1B") else numbers
    count = 3 * len(numbers)
    stages = [pipelining.PipelineStage(network(), n, count, world.device) for n in numbers]
    make = getattr(pipelining, f"Schedule{name}")
    schedule = make(stages if stages[1:] else stages[0], 6, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        given = [torch.randn(12, 8)] if 0 in numbers else []
        schedule.step(*given, target=torch.randn(12, 8) if count - 1 in numbers else None)


def test_functional():
    tensor = torch.ones(4)
    first, second = (functional.all_reduce(tensor, "sum", dist.group.WORLD) for _ in "ab")
    assert (second + first + tensor).tolist() == [5] * 4


def test_compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    @functools.partial(torch.compile, backend=backend, fullgraph=True)
    def total(tensor):
        return functional.all_reduce(tensor + 1, "sum", dist.group.WORLD) * 2

    work = dist.all_reduce(torch.ones(1), async_op=True)
    assert total(torch.ones(2)).tolist() == total(torch.ones(2)).tolist() == [8, 8]
    assert len(graphs) == 1
    work.wait()
    train(torch.compile(DDP(network()), backend="aot_eager"))


def test_buckets_and_inputs():
    flat, mine = torch.ones(12), torch.ones(2)
    works = [
        dist.all_reduce(flat[1:4], async_op=True),
        dist.all_gather([flat[5:7], flat[7:9]], mine, async_op=True),
    ]
    flat[::4][:2].add_(mine)
    flat[torch.tensor([0, 10])] = torch.zeros_like(flat).reshape(-1)[:2]
    works.append(dist.all_reduce(flat[1:4], async_op=True))
    works[-1].wait()
    flat.sum()
    for work in works:
        work.wait()


@pytest.mark.parametrize("how", ["barrier", "poll", "futures", "synchronize"])
def test_in_place_of_wait(how):
    tensor = torch.ones(4)
    work = dist.all_reduce(tensor, async_op=True)
    {
        "barrier": dist.barrier,
        "poll": lambda: list(iter(work.is_completed, True)),
        "futures": lambda: torch.futures.collect_all([work.get_future()]).wait(),
        "synchronize": torch.cpu.synchronize,
    }[how]()
    tensor.sum()
    work.wait()


def test_modes_of_the_tests_own():
    with FlopCounterMode(display=False) as counter:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        torch.ones(2, 2) @ torch.ones(2, 2)
    work.wait()
    assert counter.get_total_flops() == 16


def test_layouts_and_objects(world):
    dist.all_reduce(torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last))
    if machine.release() < (2, 15):
        dist.all_gather([torch.ones(2, 3).t() for _ in "ab"], torch.ones(3, 2))
    dist.all_gather_object([None, None], "x" * world.rank)
    (dist.recv_object_list if world.rank else dist.send_object_list)([1], 1 - world.rank)


def test_a_group_for_the_cpu(world):
    group, tensor = dist.new_group(backend="gloo"), torch.ones(2, dtype=torch.int16)
    works = [call(tensor.clone(), 1 - world.rank, group) for call in (dist.irecv, dist.isend)]
    for work in works:
        work.wait()


@pytest.mark.ranks(rules="-Crosswise, -batch_handle")
def test_allowed(world):
    calls = [dist.P2POp(call, torch.ones(1), 1 - world.rank) for call in (dist.irecv, dist.isend)]
    for work in [one.op(one.tensor, one.peer) for one in calls]:
        work.wait()
    first, second = dist.batch_isend_irecv(calls)
    assert first.wait() and second.wait()


@pytest.mark.ranks(rules="off")
def test_turned_off():
    dist.monitored_barrier()
