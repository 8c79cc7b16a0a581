"""Tests of methods and arguments that most programs leave alone."""

import inspect
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist

from ... import World
from .. import calls, peers
from ..compare import assert_values
from .interfaces import unless_refused
from .kit.marks import each, needing
from .kit.party import Party, subgroups

_MINUTE = timedelta(minutes=1)


class MethodTests:
    """Tests of the methods of groups and handles, and of rarely used arguments."""

    @pytest.mark.ranks(3)
    @each(["all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter"], "float32")
    def test_short_form(self, world: World, operation: str) -> None:
        """A group's method takes a bare tensor, and a root or a reduce op in place of options."""
        everyone = torch.tensor([[1.0, 8.0], [5.0, 2.0], [3.0, 4.0]])
        mine = everyone[world.rank].to(world.device, copy=True)
        slots = [torch.zeros_like(mine) for _ in range(world.size)]
        is_root = world.rank == 1
        has_max = world.backend.supports(operation, "MAX")
        op = dist.ReduceOp.MAX if has_max else dist.ReduceOp.SUM
        reduced = everyone.amax(0) if has_max else everyone.sum(0)
        pieces = list(everyone.flip(0).to(world.device)) if is_root else []
        gathered = slots if is_root else []
        # Each entry has the method, its arguments, its output tensors, and what they must hold.
        method, arguments, outputs, wanted = {
            "all_reduce": ("allreduce", (mine, op), [mine], reduced),
            "reduce": ("reduce", (mine, 1, op), [mine] if is_root else [], reduced),
            "broadcast": ("broadcast", (mine, 1), [mine], everyone[1]),
            "all_gather": ("allgather", (slots, mine), slots, everyone),
            "gather": ("gather", (gathered, mine, 1), gathered, everyone),
            "scatter": ("scatter", (mine, pieces, 1), [mine], everyone[-1 - world.rank]),
        }[operation]
        # The method comes from torch's class, which makes the options that a backend takes.
        short_form = getattr(dist.ProcessGroup, method)
        unless_refused(
            Party(world), method, lambda: short_form(dist.group.WORLD, *arguments).wait()
        )
        if outputs:
            assert_values(torch.stack(outputs).squeeze(0), wanted, f"ProcessGroup.{method}")

    @pytest.mark.ranks(3, isolation="none")
    @needing("gather", "float32", "subgroups")
    def test_gather_single(self, world: World) -> None:
        """`gather_single` gives the root all ranks' tensors in one tensor, or all ranks refuse."""
        everyone = Party(world)
        gather_single = getattr(dist, "gather_single", None)
        if not gather_single:
            pytest.skip("this torch has no gather_single")
        for party in [everyone, *subgroups(world, (1, 2))]:
            wanted = torch.arange(party.size * 5.0)
            mine = wanted.chunk(party.size)[party.rank].to(world.device)
            for async_op, root in ((False, {"dst": 2}), (True, {"group_dst": party.size - 1})):
                output = torch.zeros_like(wanted, device=world.device) if world.rank == 2 else None
                how = {"group": party.group, "async_op": async_op, **root}

                def gather(
                    output: torch.Tensor | None = output,
                    mine: torch.Tensor = mine,
                    how: dict[str, Any] = how,
                ) -> None:
                    if work := gather_single(mine, output, **how):
                        work.wait()

                unless_refused(party, "gather_single", gather)
                if output is not None:
                    assert_values(output, wanted, f"gather_single with {how}")
        everyone.share()

    @each(["all_reduce", "broadcast"])
    @pytest.mark.filterwarnings("ignore:.*Work::.*deprecated")
    @pytest.mark.parametrize("method", ["is_success", "synchronize"])
    def test_work_after_wait(self, world: World, operation: str, method: str) -> None:
        """A handle that was waited for says that all went well, and changes nothing more."""
        party = Party(world)
        exchange = party.prepare(party.call(operation, async_op=True))
        exchange.start()
        [work] = exchange.works
        exchange.wait()
        exchange.check()
        answer = unless_refused(party, f"Work.{method}", getattr(work, method))
        assert answer is not False, f"{exchange}: Work.{method}() is False"
        exchange.check_left_alone()

    @needing("all_reduce")
    def test_work_future_result(self, world: World) -> None:
        """The future of `Work.get_future_result` reports success after a call that went well."""
        party = Party(world)
        exchange = party.prepare(party.call("all_reduce", async_op=True))
        exchange.start()
        [work] = exchange.works
        exchange.wait()
        exchange.check()
        result = unless_refused(party, "Work.get_future_result", work.get_future_result).wait()
        assert int(result) == 0, f"{exchange}: Work.get_future_result() gives {result}"

    @pytest.mark.ranks(3)
    @needing("recv", "any_source", "float32")
    @pytest.mark.filterwarnings("ignore:.*Work::.*deprecated")
    def test_work_source_rank(self, world: World) -> None:
        """The handle of a receive from any rank tells which rank has sent the message."""
        tensor = torch.full((2,), float(world.rank), device=world.device)
        for sender in (2, 1):
            if world.rank == sender:
                dist.send(tensor, 0)
            elif world.rank == 0:
                work: Any = dist.irecv(tensor)
                work.wait()
                assert (work._source_rank(), tensor.tolist()) == (sender, [sender] * 2)
            peers.meet(world, f"sent by {sender}")

    @pytest.mark.ranks(4)
    @needing("all_reduce", "subgroups")
    def test_arguments_of_new_groups(self, world: World) -> None:
        """Each way to make groups takes a backend, a timeout and a description."""
        backend = world.backend
        if backend.new_group or backend.init:
            Party(world).end_unsupported("groups from torch's own new_group")
        how: dict[str, Any] = {
            "backend": backend.backend_string,
            "timeout": _MINUTE,
            "pg_options": backend.options() if backend.options else None,
            "group_desc": "given",
        }
        parent = dist.new_group([0, 1, 2, 3], **how)
        blocks = dist.new_subgroups(2, parent, **how)[0]
        strides = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]], **how)[0]
        for group in (parent, blocks, strides):
            assert group.group_desc == "given"
            assert dist.get_backend(group) == dist.get_backend()
            assert dist.get_backend_config(group) == dist.get_backend_config()
            party = Party(world, dist.get_process_group_ranks(group), group)
            assert (dist.get_rank(group), dist.get_world_size(group)) == (party.rank, party.size)
            party.check(party.call("all_reduce"))
        Party(world).share()

    @pytest.mark.ranks(3, isolation="none")
    @pytest.mark.c10d_needs("barrier")
    def test_barrier_with_a_timeout(self, world: World) -> None:
        """A barrier that is given time enough waits for a late rank."""
        if "timeout" not in inspect.signature(dist.barrier).parameters:
            pytest.skip("this torch's barrier takes no timeout")
        Party(world).let_be_late(1)
        peers.tell(world, f"arrived {world.rank}")
        dist.barrier(timeout=_MINUTE, **calls.on_the_device(world))
        assert peers.heard(world, "arrived 1"), "it was over before rank 1 had arrived"

    @pytest.mark.ranks(3, isolation="none")
    @pytest.mark.c10d_needs("monitored_barrier", "subgroups")
    def test_monitored_barrier_in_subgroup(self, world: World) -> None:
        """A monitored barrier waits only for its group, with or without `wait_all_ranks`."""
        for party in subgroups(world, (1, 2)):
            for wait_all_ranks in (False, True):
                party.let_be_late(1)
                peers.tell(world, f"arrived {wait_all_ranks} {world.rank}")
                dist.monitored_barrier(party.group, _MINUTE, wait_all_ranks)
                assert peers.heard(world, f"arrived {wait_all_ranks} 2")
        Party(world).share()
