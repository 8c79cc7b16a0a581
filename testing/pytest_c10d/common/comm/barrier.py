"""Tests of `barrier`."""

import pytest
import torch.distributed as dist

from ... import World
from .. import peers
from ..calls import on_the_device
from .kit.party import Party, subgroups


class BarrierTests:
    """Tests that a barrier holds each rank until all members of its group have arrived."""

    @pytest.mark.ranks(1, 2, 3, 4, isolation="none")
    @pytest.mark.c10d_needs("barrier")
    def test_barrier(self, world: World) -> None:
        """No rank leaves a barrier before all ranks have arrived, whichever rank is last."""
        _check_barrier(Party(world))

    @pytest.mark.ranks(4, isolation="none")
    @pytest.mark.c10d_needs("barrier", "subgroups")
    def test_barrier_in_subgroup(self, world: World) -> None:
        """A group's barrier waits for all its members, and for nobody else."""
        for party in subgroups(world, (1, 2, 3)):
            _check_barrier(party)
        Party(world).share()

    @pytest.mark.ranks(isolation="none")
    @pytest.mark.c10d_needs("barrier")
    def test_barrier_repeated(self, world: World) -> None:
        """Hundreds of barriers in a row each hold, so that no rank gets a round ahead."""
        for turn in range(300):
            _pass_barrier(Party(world), f"barrier {turn}", async_op=False)
        _check_barrier(Party(world))

    @pytest.mark.ranks(3, isolation="none")
    @pytest.mark.c10d_needs("barrier", "all_reduce")
    def test_barrier_drains_all_reduce(self, world: World) -> None:
        """Once a barrier is over, the collectives that were started before it have taken effect."""
        party = Party(world)
        exchanges = [
            party.prepare(party.call("all_reduce", shape=(length,), async_op=True))
            for length in (2**18, 3, 2**16, 5, 2**19)
        ]
        party.let_be_late(1)
        for exchange in exchanges:
            exchange.start()
        dist.barrier(**on_the_device(world))
        for exchange in reversed(exchanges):
            exchange.check()
        for exchange in exchanges:
            exchange.wait()


def _check_barrier(party: Party) -> None:
    """Checks blocking and asynchronous barriers, with each member late in turn."""
    __tracebackhide__ = True
    for async_op in (False, True):
        for late in range(party.size):
            party.let_be_late(late)
            name = f"barrier(async_op={async_op}) with rank {party.members[late]} late"
            _pass_barrier(party, name, async_op)


def _pass_barrier(party: Party, name: str, async_op: bool) -> None:
    """Goes through one barrier, and checks that every member had arrived before this rank left."""
    __tracebackhide__ = True
    world = party.world
    peers.tell(world, f"{name}/{world.rank}")
    work = dist.barrier(party.group, async_op=async_op, **on_the_device(world))
    if async_op:
        assert work is not None, f"{name} returned no handle"
        work.wait()
    absent = [rank for rank in party.members if not peers.heard(world, f"{name}/{rank}")]
    assert not absent, f"{name}: rank {world.rank} left before ranks {absent} had arrived"
