import pytest
import torch
import torch.distributed as dist

from pytest_c10d.backends import machine
from pytest_c10d.common.compare import assert_values


@pytest.fixture
def check_all_reduce(world):
    """Checks a sum whose every element tells which ranks took part."""

    def check(group=None, members=None):
        positions = torch.arange(1, 1032, device=world.device)
        tensor = positions * 10**world.rank
        dist.all_reduce(tensor, group=group)
        weight = sum(10**rank for rank in members or range(world.size))
        assert_values(tensor, positions * weight, "all_reduce")

    return check


@pytest.fixture
def nccl_error():
    """The class of NCCL's errors. From 2.15 the backend throws a plain C++ exception."""
    return dist.DistBackendError if machine.release() < (2, 15) else RuntimeError
