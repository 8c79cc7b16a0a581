"""NCCL's errors, and carrying on after a peer has gone missing."""

import time

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType, WorkResult
from torch.distributed.distributed_c10d import _abort_process_group

from pytest_c10d import NCCL, requires_nccl
from pytest_c10d.common.blocking import eventually, meet
from pytest_c10d.common.timeout.scenarios import measured_timeout, short_subgroup

pytestmark = [
    requires_nccl,
    pytest.mark.ranks(
        backend=NCCL,
        init=False,
        isolation="process",
        diagnose=False,
        # The watchdog would end the process, and a dump would hold up the errors.
        env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_FR_BUFFER_SIZE": "0"},
    ),
]
SECONDS_TO_ABORT = 30


def start_afresh(world):
    meet(world, "aborting")
    _abort_process_group()
    meet(world, "aborted")
    world.init_group(store=dist.PrefixStore("afresh", world.store))


@pytest.mark.ranks(2)
def test_group_that_is_kept_past_destroy_raises(world, check_all_reduce, nccl_error):
    world.init_group()
    check_all_reduce()
    kept = dist.group.WORLD
    world.destroy_group()
    with pytest.raises(nccl_error):
        kept.allreduce([torch.ones(3, device=world.device)])


@pytest.mark.ranks(3, env={"TORCH_NCCL_BLOCKING_WAIT": "1"})
def test_blocking_wait_raises_and_a_new_group_works(world, check_all_reduce, nccl_error):
    group = short_subgroup(world, measured_timeout(world), "all_reduce")
    if world.rank != 1:
        with pytest.raises(nccl_error, match=r"(?i)time"):
            dist.all_reduce(torch.ones(3, device=world.device), group=group, async_op=True).wait()
    start_afresh(world)
    check_all_reduce()


@pytest.mark.ranks(3, env={"TORCH_NCCL_PROPAGATE_ERROR": "1"})
def test_timeout_shows_as_a_status_and_spreads(world, check_all_reduce):
    timeout = measured_timeout(world)
    group = short_subgroup(world, timeout, "all_reduce")
    backend = group._get_backend(world.device)
    assert backend.get_error() == ErrorType.SUCCESS
    meet(world, "healthy")
    if world.rank == 0:
        work = dist.all_reduce(torch.ones(3, device=world.device), group=group, async_op=True)
        assert WorkResult(work.get_future_result().wait()) == WorkResult.TIMEOUT

    def has_failed(pause):
        time.sleep(pause)
        return backend.get_error() != ErrorType.SUCCESS

    assert eventually(has_failed, timeout + SECONDS_TO_ABORT)
    assert backend.get_error() == (ErrorType.REMOTE_ERROR if world.rank else ErrorType.TIMEOUT)
    start_afresh(world)
    check_all_reduce()
