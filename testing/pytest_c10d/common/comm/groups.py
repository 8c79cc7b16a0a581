"""Tests of the life of a process group."""

import pytest
import torch
import torch.distributed as dist

from ... import World
from .kit.marks import needing
from .kit.party import Party


class GroupTests:
    """Tests of making, describing and destroying groups."""

    @pytest.mark.ranks(1, 3, init=False)
    def test_init_process_group(self, world: World) -> None:
        """The default group reports the rank, size and backend that were asked for."""
        assert not dist.is_initialized()
        world.init_group()
        assert dist.is_initialized()
        assert (dist.get_rank(), dist.get_world_size()) == (world.rank, world.size)
        assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(world.size))
        if world.backend.init is None:
            assert dist.get_backend() == world.backend.backend_string.lower()
        Party(world).share()

    def test_destroy_process_group(self, world: World) -> None:
        """After the default group is destroyed, nothing is initialised.

        A collective then raises ValueError.
        """
        Party(world).share()
        world.destroy_group()
        assert not dist.is_initialized()
        with pytest.raises(ValueError):
            dist.all_reduce(torch.ones(1, device=world.device))

    @pytest.mark.ranks(init=False)
    @needing("all_reduce")
    def test_init_process_group_again(self, world: World) -> None:
        """A default group on a new store or prefix starts afresh after the last is destroyed."""
        party = Party(world)
        stores: list[dist.Store] = [dist.PrefixStore(name, world.store) for name in "ab"]
        if world.hosts == 1:
            stores.insert(1, dist.FileStore(str(world.shared_dir / "store"), world.size))
        for turn, store in enumerate(stores):
            world.init_group(store=store)
            for seed in range(3):
                party.check(party.call("all_reduce", seed=10 * turn + seed))
            party.share()
            world.destroy_group()

    @pytest.mark.ranks(3)
    @needing("all_reduce", "subgroups")
    def test_destroy_process_group_with_subgroups(self, world: World) -> None:
        """Destroying a subgroup spares the other groups.

        Destroying the default group ends all groups, whether or not they were used.
        """
        everyone = Party(world)
        doomed = Party(world, group=world.new_group())
        kept_group = world.new_group()
        kept = Party(world, group=kept_group)
        unused = world.new_group([1, 2])
        for party in (doomed, kept):
            party.check(party.call("all_reduce"))
        everyone.share()
        dist.destroy_process_group(doomed.group)
        later = Party(world, group=world.new_group())
        for seed, party in enumerate([kept, everyone, later], 1):
            party.check(party.call("all_reduce", seed=seed))
        everyone.share()
        world.destroy_group()
        assert not dist.is_initialized()
        own_groups = [kept_group, unused] if world.rank else [kept_group]
        for group in own_groups:
            with pytest.raises(ValueError):
                dist.get_global_rank(group, 0)

    @pytest.mark.ranks(3)
    @pytest.mark.c10d_needs("subgroups")
    def test_get_group_rank_and_get_global_rank(self, world: World) -> None:
        """Global and group ranks convert both ways. A rank outside the group raises ValueError."""
        members = [1, 2]
        group = world.new_group(members)
        if world.rank in members:
            assert dist.get_process_group_ranks(group) == members
            assert (group.rank(), group.size()) == (members.index(world.rank), 2)
            assert [dist.get_group_rank(group, rank) for rank in members] == [0, 1]
            assert [dist.get_global_rank(group, rank) for rank in (0, 1)] == members
            with pytest.raises(ValueError):
                dist.get_group_rank(group, 0)
            with pytest.raises(ValueError):
                dist.get_global_rank(group, 2)
        unregistered = dist.ProcessGroup(0, 1)  # type: ignore[call-arg]
        for convert in (dist.get_group_rank, dist.get_global_rank):
            with pytest.raises(ValueError):
                convert(unregistered, 0)
        Party(world).share()

    @pytest.mark.c10d_needs("subgroups")
    def test_group_desc(self, world: World) -> None:
        """A group keeps its description or gets the default. Later groups get higher names."""
        described = world.new_group(group_desc="stage one")
        plain = world.new_group()
        assert dist.group.WORLD is not None
        groups = [dist.group.WORLD, described, plain]
        assert [group.group_desc for group in groups] == ["default_pg", "stage one", "undefined"]
        numbers = [int(group.group_name) for group in groups]
        assert numbers == sorted(set(numbers))
        Party(world).share()
