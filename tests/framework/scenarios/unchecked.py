"""Tests that the checks reach only in part. Run it with --c10d-adopt --c10d-rules=nccl."""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def reduce_bits(rank, store, group_backend):
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=2)
    group = dist.new_group(backend=group_backend) if group_backend else None
    dist.all_reduce(torch.ones(1, dtype=torch.int32), dist.ReduceOp.BOR, group)
    dist.destroy_process_group()


def test_spawned(tmp_path):
    mp.spawn(reduce_bits, (tmp_path / "store", None), nprocs=2)


def test_forked(tmp_path):
    mp.start_processes(reduce_bits, (tmp_path / "store", None), nprocs=2, start_method="fork")


def test_group_that_names_gloo(tmp_path):
    mp.spawn(reduce_bits, (tmp_path / "store", "gloo"), nprocs=2)


@pytest.mark.skip
def test_skipped():
    pass


@pytest.mark.ranks(2)
def test_group_like_the_default():
    group = dist.new_group(backend=dist.get_backend())
    dist.all_reduce(torch.ones(1, dtype=torch.int32), dist.ReduceOp.BOR, group)


@pytest.mark.ranks(2)
def test_layers_of_one_size(world):
    from torch.distributed.fsdp import fully_shard

    class Choice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)

        def forward(self, batch):
            return (self.right if world.rank else self.left)(batch)

    model, mesh = Choice(), dist.init_device_mesh("cpu", (2,))
    for module in (model.left, model.right, model):
        fully_shard(module, mesh=mesh)
    model(torch.ones(2)).sum().backward()
