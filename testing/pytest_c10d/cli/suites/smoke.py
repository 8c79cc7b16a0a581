"""The smoke test that `c10d-test doctor` runs on each backend."""

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import World


@pytest.mark.ranks(2)
@pytest.mark.c10d_needs("all_reduce", "SUM", "float32")
def test_all_reduce(world: World) -> None:
    tensor = torch.tensor([1.0, -20.0], device=world.device) * (world.rank + 1)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [3.0, -60.0]
