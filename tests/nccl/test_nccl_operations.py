"""What NCCL refuses, and what it alone can do."""

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import NCCL, requires_nccl
from pytest_c10d.common import compat
from pytest_c10d.common.compare import assert_values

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


@pytest.mark.parametrize("operation", ["all_reduce", "reduce", "reduce_scatter"])
def test_premul_sum_with_a_tensor_factor(world, operation):
    """Each rank's input is scaled by that rank's own factor."""
    values = torch.arange(-4.0, 4.0, device=world.device)
    op = compat.premul_sum(torch.tensor([world.rank + 0.5], device=world.device))
    tensor = values * (world.rank + 1)
    wanted = values * (1 * 0.5 + 2 * 1.5)
    if operation == "all_reduce":
        dist.all_reduce(tensor, op)
    elif operation == "reduce":
        dist.reduce(tensor, 1, op)
        wanted = wanted if world.rank == 1 else values
    else:
        pieces = list(tensor.chunk(2))
        tensor, wanted = torch.zeros_like(pieces[0]), wanted.chunk(2)[world.rank]
        dist.reduce_scatter(tensor, pieces, op)
    assert_values(tensor, wanted, operation, atol=1e-6)
