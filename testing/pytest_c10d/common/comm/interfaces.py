from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import World

from ..compare import assert_values
from .kit.marks import each, needing
from .kit.party import Party


def _unless_refused(party: Party, what: str, action: Callable[[], Any]) -> Any:
    """For what torch lets a backend leave out, as long as every rank raises."""
    __tracebackhide__ = True
    results: list[Any] = []
    if party.refusal(lambda: results.append(action())):
        party.end_unsupported(what)
    return results[0]


class InterfaceTests:
    """The less travelled ways to make groups, issue calls and read handles."""

    @pytest.mark.ranks(4)
    @needing("all_reduce", "subgroups")
    def test_all_reduce_in_new_subgroups(self, world: World) -> None:
        """`new_subgroups` cuts the world into blocks, and its enumerating form as it is told."""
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

    @pytest.mark.ranks(4)
    @needing("all_reduce", "subgroups")
    def test_all_reduce_in_split_group(self, world: World) -> None:
        """`split_group` gives each rank its part and leaves the parent usable, or is refused."""
        everyone, parts = Party(world), [[0, 3], [1, 2]]
        # torch splits only a group that is bound to a device, by its index.
        assert dist.group.WORLD is not None
        dist.group.WORLD.bound_device_id = torch.device(world.device.type, world.device.index or 0)
        everyone.check(everyone.call("all_reduce"))
        group = _unless_refused(
            everyone, "split_group", lambda: dist.distributed_c10d.split_group(split_ranks=parts)
        )
        part = Party(world, next(one for one in parts if world.rank in one), group)
        for seed, party in enumerate([part, everyone, part], 1):
            party.check(party.call("all_reduce", seed=seed))
        everyone.share()

    @needing("all_reduce", "subgroups")
    def test_all_reduce_after_abort(self, world: World) -> None:
        """Aborting an idle group returns or is refused, and spares the other groups."""
        everyone, doomed = Party(world), Party(world, group=world.new_group())
        for party in (everyone, doomed):
            party.check(party.call("all_reduce"))
        everyone.share()
        _unless_refused(everyone, "abort", doomed.group.abort)
        for seed, party in enumerate([everyone, Party(world, group=world.new_group())], 1):
            party.check(party.call("all_reduce", seed=seed))
        everyone.share()

    @pytest.mark.ranks(3)
    @each(
        ["all_reduce", "all_gather_single", "reduce_scatter_single"],
        fresh=("all_reduce", "all_gather_single", "reduce_scatter_single"),
    )
    def test_coalescing_manager(self, world: World, operation: str) -> None:
        """Calls of different lengths that the manager issues as one are each right, or refused."""
        party = Party(world)
        party.check(party.call(operation))
        exchanges = [party.prepare(party.call(operation, shape=(n,))) for n in (5, 4099, 1)]

        def coalesce() -> None:
            with dist.distributed_c10d._coalescing_manager(async_ops=True) as manager:
                for exchange in exchanges:
                    exchange.start()
            manager.wait()

        _unless_refused(party, f"coalesced {operation}", coalesce)
        for exchange in exchanges:
            exchange.check()

    @each(["all_reduce", "broadcast"])
    def test_work_result(self, world: World, operation: str) -> None:
        """After a wait, `Work.result` is the call's tensor, or is refused."""
        party = Party(world)
        exchange = party.prepare(party.call(operation, async_op=True))
        exchange.start()
        [work], [tensor] = exchange.works, exchange.tensors()
        exchange.wait()
        [result] = _unless_refused(party, "Work.result", work.result)
        assert_values(result, tensor, f"{exchange}, the handle's result")
        exchange.check()

    @each(["all_reduce"])
    @pytest.mark.filterwarnings("ignore:.*Work::exception.*deprecated")
    def test_work_exception(self, world: World, operation: str) -> None:
        """After a call that went well, `Work.exception` is None, or is refused."""
        party = Party(world)
        exchange = party.prepare(party.call(operation, async_op=True))
        exchange.start()
        [work] = exchange.works
        exchange.wait()
        exchange.check()
        assert _unless_refused(party, "Work.exception", work.exception) is None
