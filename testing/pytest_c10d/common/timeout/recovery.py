"""Tests of aborting a stuck call, changing a timeout, and starting again with a new group."""

import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from ... import World
from ..blocking import BackgroundCall
from ..devices import select_device
from ..peers import PATIENCE, meet
from . import scenarios
from .stall import check_stall

needs = pytest.mark.c10d_needs


class RecoveryTests:
    """Tests of the ways in which a program frees a stuck call, and goes on afterwards."""

    # torch's docstring asks for this variable, so that NCCL's watchdog does not end the process
    # during the abort.
    @pytest.mark.ranks(env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"})
    @needs("abort", "all_reduce")
    def test_abort_frees_a_stuck_call(self, world: World) -> None:
        """Aborting ends a call that waits for an absent peer, and a new group then works."""
        world.init_group()
        assert _sum(world) == [7.0]
        meet(world, "connected")
        abort = dist.distributed_c10d._abort_process_group
        if world.rank == 0:
            stuck = BackgroundCall("an all_reduce whose group was aborted", partial(_sum, world))
            stuck.check_blocked("the peer has not made the call")
            BackgroundCall("abort", abort).result(_patience(world))
            # Only on the CPU must the call raise. On an accelerator, the freed stream carries on
            # with whatever its tensor holds.
            if not stuck.has_raised(_patience(world)) and world.device.type == "cpu":
                stuck.error()
        meet(world, "aborted")
        if world.rank != 0:
            BackgroundCall("abort", abort).result(_patience(world))
        _start_again(world)

    @needs("set_timeout", "group_timeout", "all_reduce")
    def test_set_timeout_shortens_the_timeout(self, world: World) -> None:
        """A live group's calls give up at the timeout that it was last given."""
        check_stall(world, scenarios.shortened_timeout, absent=1)

    @needs("set_timeout", "group_timeout", "subgroups", "all_reduce")
    def test_set_timeout_lengthens_the_timeout(self, world: World) -> None:
        """A call outlasts its group's old timeout once `set_timeout` has lengthened it."""
        timeout = scenarios.measured_timeout(world)
        group = scenarios.short_subgroup(world, timeout, "all_reduce")
        group.set_timeout(timedelta(minutes=5))
        meet(world, "lengthened")
        if world.rank == 1:
            time.sleep(timeout * 1.25)
        assert _sum(world, group) == [7.0]

    @needs("all_reduce")
    def test_destroyed_group(self, world: World) -> None:
        """A call in a destroyed group raises or gives the right result. It never hangs."""
        world.init_group()
        kept = dist.group.WORLD
        assert _sum(world, kept) == [7.0]
        meet(world, "used")
        world.destroy_group()
        meet(world, "destroyed")
        late = BackgroundCall("all_reduce in a destroyed group", partial(_sum, world, kept))
        if not late.has_raised(_patience(world)):
            assert late.result() == [7.0]
        meet(world, "over")

    @needs("group_timeout", "timeout_errors", "all_reduce")
    def test_new_group_after_a_timeout(self, world: World) -> None:
        """A group whose call has timed out can be destroyed, and the next group works."""
        stall = scenarios.default_group(world)
        if world.rank == 0:
            BackgroundCall("all_reduce", partial(_sum, world)).error(stall.timeout)
        meet(world, "timed out")
        BackgroundCall("destroy_process_group", world.destroy_group).result(10 * PATIENCE)
        _start_again(world)


def _start_again(world: World) -> None:
    """Makes a new default group, and checks that it works."""
    __tracebackhide__ = True
    meet(world, "starting again")
    world.init_group(store=dist.PrefixStore("again", world.store))
    assert _sum(world) == [7.0]
    meet(world, "started again")


def _sum(world: World, group: dist.ProcessGroup | None = None) -> list[float]:
    select_device(world)
    tensor = torch.tensor([world.rank + 3.0], device=world.device)
    dist.all_reduce(tensor, group=group)
    return tensor.tolist()


def _patience(world: World) -> float:
    return PATIENCE * (1 if world.device.type == "cpu" else 10)
