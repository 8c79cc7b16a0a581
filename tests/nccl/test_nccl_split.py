"""What split_group does with NCCL's options, and with a group of two backends."""

import inspect

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import NCCL, requires_gloo, requires_nccl_version
from pytest_c10d.backends import machine

pytestmark = [
    requires_nccl_version((2, 18), "to split a communicator"),
    pytest.mark.ranks(2, backend=NCCL, init=False),
    pytest.mark.filterwarnings("ignore:backend_options._timeout was specified"),
]
MIXED = "cpu:gloo,cuda:nccl"


def init(world, backend="nccl", **arguments):
    """Only a group that is bound to a device can be split."""
    place = {"rank": world.rank, "world_size": world.size, "device_id": world.device}
    dist.init_process_group(backend, store=world.store, **place, **arguments)


@requires_gloo
def test_split_of_a_mixed_group(world, check_all_reduce):
    init(world, MIXED)
    group = dist.split_group(split_ranks=[[0, 1]])
    check_all_reduce(group)
    on_cpu = torch.tensor([world.rank + 3])
    dist.all_reduce(on_cpu, group=group)
    assert on_cpu.tolist() == [7]


@requires_gloo
@pytest.mark.skipif(
    "backend" not in inspect.signature(dist.split_group).parameters,
    reason="this release's split_group cannot leave out a backend",
)
def test_split_that_keeps_one_backend(world, check_all_reduce):
    init(world, MIXED)
    group = dist.split_group(split_ranks=[[0, 1]], backend="cuda:nccl")
    check_all_reduce(group)
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1), group=group)


def test_split_inherits_options(world, check_all_reduce):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    init(world, pg_options=options)
    group = dist.split_group(split_ranks=[[0, 1]])
    inherited = group._get_backend(world.device).options
    assert (inherited.is_high_priority_stream, inherited.config.max_ctas) == (True, 4)
    check_all_reduce(group)


@pytest.mark.skipif(machine.release() >= (2, 15), reason="this release does not count splits")
def test_splits_are_counted(world):
    init(world)
    parent = dist.group.WORLD._get_backend(world.device)
    for count in (1, 2):
        dist.split_group(split_ranks=[[0, 1]])
        assert parent.comm_split_count() == count
