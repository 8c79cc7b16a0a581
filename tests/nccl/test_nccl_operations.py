"""What NCCL refuses."""

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import NCCL, requires_nccl

pytestmark = [requires_nccl, pytest.mark.ranks(2, backend=NCCL)]


@pytest.mark.parametrize("op", ["BAND", "BOR", "BXOR"])
def test_bitwise_ops_are_refused(world, op):
    tensor = torch.ones(3, dtype=torch.int32, device=world.device)
    with pytest.raises(ValueError, match=f"ReduceOp.{op} with NCCL"):
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op))


def test_sparse_all_reduce_is_refused(world):
    with pytest.raises(RuntimeError, match=r"(?i)sparse"):
        dist.all_reduce(torch.eye(3, device=world.device).to_sparse())


def test_send_of_a_view_with_gaps_is_refused(world):
    view = torch.ones(4, 4, device=world.device)[:, ::2]
    with pytest.raises(ValueError, match=r"dense|contiguous"):
        (dist.send if world.rank == 0 else dist.recv)(view, 1 - world.rank)


def test_several_tensors_in_one_call_are_refused(world):
    tensors = [torch.ones(3, device=world.device) for _ in range(2)]
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)(one|single) tensor"):
        dist.group.WORLD.allreduce(tensors)
