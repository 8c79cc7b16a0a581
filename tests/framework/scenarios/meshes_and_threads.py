"""Bugs whose reports need the name of a mesh's dimension, or of a thread."""

import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.device_mesh import init_device_mesh

pytestmark = pytest.mark.ranks(2, timeout=100)


@pytest.mark.ranks(4)
def test_wrong_dimension(world):
    dist.barrier()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    dist.all_reduce(torch.ones(1), group=mesh.get_group("dp" if world.rank else "tp"))


def interleave_differently(world, start_thread):
    """Rank 0's main thread is first on the group, and rank 1's other thread is."""
    if world.rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
    start_thread()
    while world.rank == 1 and not dist.group.WORLD._get_sequence_number_for_group():
        pass
    (dist.all_reduce(torch.ones(1), async_op=True) if world.rank else work).wait()


def test_async_save(world):
    state = {"w": torch.ones(4)}
    interleave_differently(
        world, lambda: checkpoint.async_save(state, checkpoint_id=world.shared_dir)
    )


def test_own_thread(world):
    thread = threading.Thread(target=dist.barrier, name="metrics", daemon=True)
    interleave_differently(world, thread.start)
