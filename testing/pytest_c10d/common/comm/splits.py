"""Tests of `split_group` and `shrink_group`."""

from datetime import timedelta
from typing import Any

import pytest
import torch.distributed as dist

from ... import World
from ...backends import machine
from ..devices import init_for_splitting, init_with_device_id, obstacle_to_splitting
from .kit.marks import needing
from .kit.party import Party

_splitting = needing("all_reduce", "split")


class SplitTests:
    """Tests of groups that are cut out of another group, with no rendezvous of their own."""

    @pytest.mark.ranks(2, 4, init=False)
    @_splitting
    def test_partial_split(self, world: World) -> None:
        """A rank that is in no part of a split gets no group."""
        everyone = splittable(world)
        members = list(range(1, world.size))
        group = split(None, [members])
        if world.rank in members:
            _check_sum(world, members, group)
        else:
            # torch 2.13 returns None, and torch 2.16 returns NON_GROUP_MEMBER.
            assert group in (None, dist.GroupMember.NON_GROUP_MEMBER)
        everyone.check(everyone.call("all_reduce"))

    @pytest.mark.ranks(4, 8, init=False)
    @_splitting
    def test_nested_split(self, world: World) -> None:
        """The ranks that are given to `split_group` are ranks of the parent group."""
        everyone = splittable(world)
        evens_and_odds = [list(range(start, world.size, 2)) for start in (0, 1)]
        parent = split(None, evens_and_odds)
        members = evens_and_odds[world.rank % 2]
        half = world.size // 4
        _check_sum(world, members, parent)
        child = split(parent, [list(range(half)), list(range(half, 2 * half))])
        own_half = members[:half] if world.rank in members[:half] else members[half:]
        _check_sum(world, own_half, child)
        everyone.share()

    @pytest.mark.ranks(init=False)
    @needing("all_gather", "split")
    def test_reordered_split(self, world: World) -> None:
        """Data follows the order of ranks that a split group reports.

        From torch 2.15 on, that is the order that was given.
        """
        splittable(world)
        group = split(None, [[1, 0]], timeout=timedelta(minutes=1), group_desc="given")
        assert group.group_desc == "given"
        order = dist.get_process_group_ranks(group)
        assert order == [1, 0] or (machine.release() < (2, 15) and order == [0, 1])
        party = Party(world, order, group)
        party.check(party.call("all_gather"))

    @pytest.mark.ranks(init=False)
    @_splitting
    def test_parent_outlives_its_split(self, world: World) -> None:
        """Destroying a split group leaves its parent usable."""
        splittable(world)
        group = split(None, [[0, 1]])
        _check_sum(world, [0, 1], group)
        dist.destroy_process_group(group)
        _check_sum(world, [0, 1], dist.group.WORLD)

    @pytest.mark.ranks(3, init=False, diagnose=False)
    @needing("all_reduce", "subgroups", "shrink")
    def test_shrink(self, world: World) -> None:
        """`shrink_group` makes a group without one rank, and spares the other groups.

        The rank that is left out takes no part in the call.
        """
        init_with_device_id(world, None if world.device.type == "cpu" else world.device)
        everyone = Party(world)
        group = world.new_group()
        _check_sum(world, [0, 1, 2], group)
        everyone.share()
        if world.rank == 1:
            dist.destroy_process_group(group)
        else:
            _check_sum(world, [0, 2], dist.distributed_c10d.shrink_group([1], group))
        everyone.check(everyone.call("all_reduce"))
        everyone.share()


def splittable(world: World) -> Party:
    """Makes a default group that can be split, and returns its party.

    It ends the test as unsupported if this torch cannot split a group on the world's device.
    """
    __tracebackhide__ = True
    everyone = Party(world)
    if obstacle := obstacle_to_splitting(world):
        everyone.end_unsupported(obstacle)
    init_for_splitting(world)
    return everyone


def split(parent: dist.ProcessGroup | None, parts: list[list[int]], **arguments: Any) -> Any:
    """Calls torch's `split_group`, and returns the group of this rank's part."""
    return dist.distributed_c10d.split_group(parent, parts, **arguments)


def _check_sum(world: World, members: list[int], group: dist.ProcessGroup | None) -> None:
    """Checks that the group has these members, and that an `all_reduce` in it is right."""
    __tracebackhide__ = True
    assert dist.get_process_group_ranks(group) == members
    party = Party(world, members, group)
    party.check(party.call("all_reduce"))
