"""Tests of the parts of `torch.distributed` that fewer programs use."""

from collections.abc import Callable
from typing import Any

import pytest
import torch.distributed as dist

from ... import World
from ...backends.capabilities import FEATURES
from .. import peers
from ..compare import assert_values
from ..refusals import is_refusal
from .kit.call import OPERATIONS, TRANSFERS
from .kit.marks import each, needing
from .kit.party import Party
from .splits import split, splittable


def unless_refused(party: Party, what: str, action: Callable[[], Any]) -> Any:
    """Returns the action's result, or ends the test as unsupported if every rank refuses it.

    The error must say that the backend lacks the feature. If `what` is a capability, the backend's
    description must declare it unsupported too, or the test fails.
    """
    __tracebackhide__ = True
    results: list[Any] = []
    if error := party.refusal(lambda: results.append(action())):
        if not is_refusal(error):
            raise error
        if what in FEATURES and party.world.backend.supports(what):
            hint = f"if that is meant, add {what!r} to its description's unsupported"
            raise NotImplementedError(f"the backend refuses {what}; {hint}") from error
        party.end_unsupported(what)
    return results[0]


class InterfaceTests:
    """Tests of the less common ways to make groups, issue calls and read handles."""

    @pytest.mark.ranks(4)
    @needing("all_reduce", "subgroups")
    def test_all_reduce_in_new_subgroups(self, world: World) -> None:
        """`new_subgroups` cuts the world into blocks, and its enumerating form into given parts."""
        if world.backend.new_group:
            Party(world).end_unsupported("groups from torch's own new_group")
        blocks, _ = dist.new_subgroups(group_size=2)
        strides, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        first = world.rank - world.rank % 2
        for group, members in (
            (blocks, (first, first + 1)),
            (strides, (world.rank % 2, world.rank % 2 + 2)),
        ):
            assert tuple(dist.get_process_group_ranks(group)) == members
            party = Party(world, members, group)
            party.check(party.call("all_reduce"))
        Party(world).share()

    @pytest.mark.ranks(4, init=False)
    @needing("all_reduce", "split")
    def test_all_reduce_in_split_group(self, world: World) -> None:
        """`split_group` gives each rank its part, and leaves the parent usable."""
        everyone = splittable(world)
        parts = [[0, 3], [1, 2]]
        members = next(one for one in parts if world.rank in one)
        part = Party(world, members, split(None, parts))
        for seed, party in enumerate([part, everyone, part]):
            party.check(party.call("all_reduce", seed=seed))
        everyone.share()

    @needing("all_reduce", "subgroups")
    def test_all_reduce_after_abort(self, world: World) -> None:
        """Aborting an idle group returns, and spares the other groups."""
        everyone = Party(world)
        group = world.new_group()
        doomed = Party(world, group=group)
        for party in (everyone, doomed):
            party.check(party.call("all_reduce"))
        everyone.share()
        unless_refused(everyone, "abort", group.abort)
        for seed, party in enumerate([everyone, Party(world, group=world.new_group())], 1):
            party.check(party.call("all_reduce", seed=seed))
        everyone.share()

    @pytest.mark.ranks(3)
    @each(
        ["all_reduce", "all_gather_single", "reduce_scatter_single"],
        "coalescing",
        fresh=("all_reduce", "all_gather_single", "reduce_scatter_single"),
    )
    def test_coalescing_manager(self, world: World, operation: str) -> None:
        """Calls of different lengths are each right when the coalescing manager combines them."""
        party = Party(world)
        party.check(party.call(operation))
        exchanges = [party.prepare(party.call(operation, shape=(n,))) for n in (5, 4099, 1)]

        def coalesce() -> None:
            with dist.distributed_c10d._coalescing_manager(async_ops=True) as manager:
                for exchange in exchanges:
                    exchange.start()
            manager.wait()

        unless_refused(party, "coalescing", coalesce)
        for exchange in exchanges:
            exchange.check()

    @needing("all_reduce", "subgroups", "sequence_numbers")
    def test_sequence_numbers(self, world: World) -> None:
        """A collective raises only its own group's sequence number, by as much on every rank."""
        groups: list[Any] = [dist.group.WORLD, world.new_group()]
        parties = [Party(world, group=group) for group in groups]
        for turn, party in enumerate([*parties, *parties]):
            before = [group._get_sequence_number_for_group() for group in groups]
            party.check(party.call("all_reduce", seed=turn))
            after = [group._get_sequence_number_for_group() for group in groups]
            steps = [new - old for old, new in zip(before, after, strict=True)]
            own = steps[turn % 2]
            other = steps[1 - turn % 2]
            assert own > 0 == other, f"all_reduce moved its group by {own}, and another by {other}"
            told = parties[0].share(str(after))
            assert len(set(told.values())) == 1, f"the numbers by rank differ: {told}"

    @pytest.mark.ranks(3)
    @each(OPERATIONS, "sequence_numbers", fresh=TRANSFERS)
    def test_members_agree_on_the_sequence_number(self, world: World, operation: str) -> None:
        """A group's members agree on its sequence number after any call.

        They agree even after a call in which some members have done more than others.
        """
        party = Party(world)
        for async_op in (False, True):
            party.check(party.call(operation, root=1, async_op=async_op))
        party.check_sequence_numbers(f"two calls of {operation}")

    @needing("all_reduce", "completion_hooks")
    def test_completion_hook(self, world: World) -> None:
        """A completion hook runs once for each call, and only after that call has completed."""
        party = Party(world)
        told: list[object] = []
        group: Any = dist.group.WORLD
        group._enable_collectives_timing()
        group._register_on_completion_hook(told.append)
        calls = (party.call("all_reduce", async_op=True, seed=seed) for seed in range(3))
        exchanges = list(map(party.prepare, calls))
        party.check(party.call("all_reduce"))
        group._wait_for_pending_works()
        for rank in range(world.size):
            if world.rank == rank:
                for exchange in exchanges:
                    exchange.start()
                is_early = rank == 0 and peers.soon(lambda: len(told) > 1, 0.05)
                assert not is_early, "the hook was called before the peer had made the call"
            party.share()
        for exchange in exchanges:
            exchange.wait()
            exchange.check()
        group._wait_for_pending_works()
        assert len(told) == 4, f"the hook was called {len(told)} times for 4 calls"

    @each(["all_reduce", "broadcast"])
    def test_work_result(self, world: World, operation: str) -> None:
        """`Work.result` returns the call's tensor after a wait, or is refused."""
        party = Party(world)
        exchange = party.prepare(party.call(operation, async_op=True))
        exchange.start()
        [work] = exchange.works
        [tensor] = exchange.tensors()
        exchange.wait()
        [result] = unless_refused(party, "Work.result", work.result)
        assert_values(result, tensor, f"{exchange}, the handle's result")
        exchange.check()

    @each(["all_reduce"])
    @pytest.mark.filterwarnings("ignore:.*Work::exception.*deprecated")
    def test_work_exception(self, world: World, operation: str) -> None:
        """`Work.exception` returns None after a call that went well, or is refused."""
        party = Party(world)
        exchange = party.prepare(party.call(operation, async_op=True))
        exchange.start()
        [work] = exchange.works
        exchange.wait()
        exchange.check()
        assert unless_refused(party, "Work.exception", work.exception) is None
