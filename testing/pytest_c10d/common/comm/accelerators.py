"""Tests of what only an accelerator has: streams, a current device and cached memory."""

import functools

import pytest
import torch
import torch.distributed as dist

from ... import World
from ..blocking import BackgroundCall
from ..devices import init_with_device_id, skip_on_cpu, synchronize
from .kit.call import RETURNING_WORK
from .kit.marks import each, needing, selected_by
from .kit.party import Party


class AcceleratorTests:
    """Tests of streams, of the current device, and of groups that are bound to a device."""

    @pytest.mark.ranks(1, 2, init=False)
    @needing("all_reduce", "device_id")
    @pytest.mark.parametrize("given_as", ["device", "index"])
    def test_init_with_device_id(self, world: World, given_as: str) -> None:
        """`device_id` may be a device or its index. The group is bound to the device, and works."""
        skip_on_cpu(world)
        init_with_device_id(world, world.device if given_as == "device" else world.device.index)
        assert dist.group.WORLD is not None
        assert dist.group.WORLD.bound_device_id == world.device
        groups: list[dist.ProcessGroup | None] = [None]
        if world.backend.supports("subgroups"):
            groups.append(world.new_group())
        for group in groups:
            party = Party(world, group=group)
            party.check(party.call("all_reduce"))

    @needing("barrier")
    def test_barrier_with_device_ids(self, world: World) -> None:
        """A barrier that is given `device_ids` holds each rank until all ranks have arrived."""
        skip_on_cpu(world)
        Party(world).let_be_late(1)
        world.store.set(f"arrived/{world.rank}", "")
        dist.barrier(device_ids=[world.device.index])
        assert world.store.check([f"arrived/{rank}" for rank in range(world.size)])

    @selected_by(RETURNING_WORK)
    @pytest.mark.ranks(isolation="none")
    @pytest.mark.parametrize("waits_on", ["same", "another"])
    def test_side_stream(self, world: World, waits_on: str) -> None:
        """A call runs after the work that its stream has queued, and before work after its wait."""
        skip_on_cpu(world)
        party = Party(world)
        is_async = waits_on == "another"
        starting = torch.Stream(world.device)
        waiting = torch.Stream(world.device) if is_async else starting
        for call in party.working(party.call(name, shape=(70001,)) for name in RETURNING_WORK):
            exchange = party.prepare(call.but(async_op=is_async, seed=1))
            buffers = [(tensor, tensor.clone()) for tensor in exchange.tensors()]
            for tensor, _ in buffers:
                tensor.zero_()
            synchronize(world)
            with starting:
                _keep_busy(world)
                for tensor, values in buffers:
                    tensor.copy_(values)
                exchange.start()
            with waiting:
                exchange.wait()
                exchange.check()
            synchronize(world)

    @each(["all_reduce"])
    def test_thread_with_no_device_selected(self, world: World, operation: str) -> None:
        """A call uses its tensor's device, though a new thread's current device is the first."""
        skip_on_cpu(world)
        party = Party(world)
        party.check(party.call(operation))
        exchange = party.prepare(party.call(operation, seed=1))
        BackgroundCall(operation, exchange.finish).result(30)
        synchronize(world)
        exchange.check()

    @each(["all_gather"])
    def test_emptying_the_cache(self, world: World, operation: str) -> None:
        """The memory of an input that only a pending call holds is not given to a new tensor."""
        skip_on_cpu(world)
        party = Party(world)
        exchange = party.prepare(party.call(operation, shape=(2**20,)))
        *outputs, mine = exchange.tensors()
        work = dist.all_gather(outputs, mine.clone(), async_op=True)
        torch.zeros_like(mine)
        getattr(torch.get_device_module(world.device), "empty_cache", lambda: None)()
        assert work is not None
        work.wait()
        exchange.check()


def _keep_busy(world: World) -> None:
    """Queues slow work on the current stream.

    A backend that does not wait for that stream then gets ahead of it.
    """
    functools.reduce(torch.mm, [torch.eye(512, device=world.device)] * 8)
