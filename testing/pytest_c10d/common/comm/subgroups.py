"""Tests of groups other than the default group."""

import warnings
from datetime import timedelta

import pytest
import torch.distributed as dist

from ... import World
from .. import compat
from .kit.call import COLLECTIVES, OPERATIONS, REDUCTIONS
from .kit.exchange import Exchange
from .kit.marks import each, needing, selected_by
from .kit.party import Party, subgroups
from .kit.plans import PLANS

_TO_CONNECT = timedelta(seconds=0.9)


class SubgroupTests:
    """Tests of making subgroups, and of operations in them."""

    @selected_by(["all_reduce", "broadcast"])
    def test_new_group(self, world: World) -> None:
        """Groups of all ranks and of one rank work, or the backend declares and refuses them."""
        party = Party(world)
        calls = party.working(party.call(name) for name in ("all_reduce", "broadcast"))

        def use_new_groups() -> None:
            for members in ([0, 1], [0], [1]):
                group = world.new_group(members)
                if world.rank in members:
                    assert dist.get_world_size(group) == len(members)
                    assert dist.get_rank(group) == members.index(world.rank)
                    for call in calls:
                        Party(world, members, group).check(call)

        if not world.backend.supports("subgroups"):
            party.confirm_unsupported(["subgroups"], use_new_groups)
        use_new_groups()

    @pytest.mark.ranks(4)
    @each(OPERATIONS, "subgroups")
    def test_in_subgroup(self, world: World, operation: str) -> None:
        """Only a group's members take part in its calls, and they do so in group order.

        A root may be named by its global rank or by its group rank.
        """
        # Two groups run side by side, and overlap with a third.
        parties = subgroups(world, (1, 2, 3), (0, 2), (1, 3))
        for party in parties:
            for root in party.roots(operation):
                call = party.call(operation, root=root)
                party.check(call)
                party.check(call.but(by_group_rank=True, async_op=True, shape=(3, 1367)))
        everyone = Party(world)
        everyone.check(everyone.call(operation, root=3))

    @pytest.mark.ranks(3)
    @each(REDUCTIONS, "subgroups", "AVG")
    def test_avg_in_subgroup(self, world: World, operation: str) -> None:
        """AVG divides by the size of the group."""
        for party in subgroups(world, (1, 2)):
            party.check(party.call(operation, reduce_op="AVG", root=1))
        Party(world).share()

    @pytest.mark.ranks(3)
    @each(["all_reduce", "broadcast"], "subgroups")
    def test_groups_in_flight_together(self, world: World, operation: str) -> None:
        """Similar calls in flight on several groups do not mix, even with the same members."""
        parties = [Party(world), *subgroups(world, (0, 1, 2), (1, 2), (1, 2))]
        for party in parties:
            party.check(party.call(operation))
        exchanges = [
            party.prepare(party.call(operation, async_op=True, root=1, seed=10 * turn + index))
            for turn in range(3)
            for index, party in enumerate(parties)
        ]
        for exchange in exchanges:
            exchange.start()
        for exchange in reversed(exchanges):
            exchange.wait()
            exchange.check()

    @pytest.mark.ranks(3)
    @pytest.mark.skipif(not compat.can_keep_rank_order(), reason="new_group has no sort_ranks")
    @each(["all_gather", "broadcast"], "subgroups", fresh=OPERATIONS)
    def test_unsorted_group(self, world: World, operation: str) -> None:
        """With `sort_ranks=False` the given order sets the group's ranks and the gather order."""
        members = [2, 0, 1]
        party = Party(world, members, world.new_group(members, sort_ranks=False))
        assert dist.get_process_group_ranks(party.group) == members
        assert dist.get_rank(party.group) == party.rank
        for root in party.roots(operation):
            party.check(party.call(operation, root=root))

    @pytest.mark.parametrize(
        "level",
        [
            pytest.param(level, marks=pytest.mark.ranks(env={"TORCH_DISTRIBUTED_DEBUG": level}))
            for level in ("OFF", "INFO", "DETAIL")
        ],
    )
    @pytest.mark.ranks(init=False)
    @pytest.mark.c10d_needs("subgroups")
    @selected_by(COLLECTIVES)
    def test_non_member(self, world: World, level: str) -> None:
        """On a rank outside the group, a collective warns and leaves the tensors alone."""
        if error := Party(world).refusal(world.init_group):
            if level != "DETAIL":
                raise error
            # At this level torch wraps the backend, and asks more of it than it documents.
            Party(world).end_unsupported("TORCH_DISTRIBUTED_DEBUG=DETAIL")
        group = world.new_group([1])
        if world.rank == 1:
            return
        assert group == dist.GroupMember.NON_GROUP_MEMBER
        assert (dist.get_rank(group), dist.get_world_size(group)) == (-1, -1)
        for operation in COLLECTIVES:
            exchange = Exchange(
                Party(world).call(operation, by_group_rank=True), world, (0,), group
            )
            PLANS[operation](exchange)
            exchange.recycle()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                exchange.finish()
            said = [str(warning.message) for warning in caught]
            assert any("does not belong" in text for text in said), f"{operation} warned {said}"
            exchange.check_left_alone()

    @pytest.mark.ranks(3)
    @needing("all_reduce", "subgroups")
    def test_local_synchronization(self, world: World) -> None:
        """With `use_local_synchronization`, only a group's members need to make the group.

        The group's ranks are sorted, and two such groups do not mix.
        """
        if world.rank == 0:
            outside = world.new_group([2, 1], use_local_synchronization=True)
            assert outside in (None, dist.GroupMember.NON_GROUP_MEMBER)
        else:
            groups = [world.new_group([2, 1], use_local_synchronization=True) for _ in range(2)]
            assert groups[0] is not groups[1]
            for seed, group in enumerate(groups * 2):
                assert dist.get_process_group_ranks(group) == [1, 2]
                party = Party(world, [1, 2], group)
                party.check(party.call("all_reduce", seed=seed))
        Party(world).share()

    @pytest.mark.ranks(timeout=10)
    @needing("all_reduce", "subgroups")
    def test_local_synchronization_after_partial_group(self, world: World) -> None:
        """Ranks that belong to different numbers of groups can still make a group together."""
        world.new_group([0])
        party = Party(world)
        party.share()
        group = world.new_group([0, 1], use_local_synchronization=True, timeout=_TO_CONNECT)
        Party(world, group=group).check(party.call("all_reduce"))
