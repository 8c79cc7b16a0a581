import time

import pytest
import torch
import torch._dynamo  # It takes seconds, which are no part of any test.
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2, timeout=100)


def ones(count=4, dtype=torch.float32):
    return torch.ones(count, dtype=dtype)


def train(steps):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for _ in range(steps):
        model(torch.ones(1, 2)).sum().backward()


def test_different_collectives(world):
    if world.rank == 0:
        dist.all_reduce(ones())
    else:
        dist.broadcast(ones(), src=0)


@pytest.mark.ranks(3)
def test_ring_of_receives(world):
    dist.recv(ones(), src=(world.rank + 1) % 3)
    dist.send(ones(), dst=(world.rank - 1) % 3)


def test_tags(world):
    if world.rank == 0:
        dist.send(ones(), dst=1, tag=7)
    else:
        dist.recv(ones(), src=0, tag=8)


def test_early_return(world):
    dist.barrier()
    if world.rank == 1:
        return
    dist.all_reduce(ones())


def test_across_groups(world):
    groups = [dist.group.WORLD, dist.new_group([0, 1])]
    dist.all_reduce(ones(), group=groups[world.rank])
    dist.all_reduce(ones(), group=groups[1 - world.rank])


def test_async(world):
    if world.rank == 0:
        work = dist.all_reduce(ones(), async_op=True)
        work.wait()


def test_future(world):
    if world.rank == 0:
        dist.all_reduce(ones(), async_op=True).get_future().wait()


@pytest.mark.ranks(3)
def test_new_group(world):
    if world.rank != 2:
        dist.new_group([0, 1, 2])
    dist.barrier()


def test_ddp_steps(world):
    train(4 - world.rank)


def test_ddp_steps_then_barrier(world):
    train(4 - world.rank)
    dist.barrier()


def test_skip_strands_a_peer(world):
    if world.rank == 1:
        pytest.skip("only me")
    dist.barrier()


@pytest.mark.ranks(3)
def test_reduce_op(world):
    dist.all_reduce(ones(), dist.ReduceOp.MAX if world.rank == 1 else dist.ReduceOp.SUM)


def test_dtype(world):
    dist.all_reduce(ones(dtype=torch.int32 if world.rank else torch.float32))


def test_size(world):
    dist.all_reduce(ones(4 + 4 * world.rank))


def test_root(world):
    dist.broadcast(ones(), src=world.rank)


def test_splits(world):
    sent, expected = [[1, 2], [3, 4]][world.rank], [[1, 3], [5, 4]][world.rank]
    dist.all_to_all_single(ones(sum(expected)), ones(sum(sent)), expected, sent)


def test_early_in_a_long_run(world):
    dist.all_reduce(ones(), dist.ReduceOp.MIN if world.rank else dist.ReduceOp.SUM)
    for _ in range(3000):
        dist.all_reduce(ones())


@pytest.mark.ranks(timeout=2)
def test_unprovable(world):
    dist.barrier()
    if world.rank == 1:
        time.sleep(600)
    dist.all_reduce(ones())


def test_unique_id(world):
    if world.rank == 1:
        raise RuntimeError("[1] is setting up NCCL communicator and retrieving ncclUniqueId")
    time.sleep(600)
