"""The conformance tests of timeouts, and of peers that are late, absent or dead."""

import re
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from ... import Backend, World, skip_if_win32
from ...marks.gates import unsupported
from .. import loopback
from ..blocking import BackgroundCall
from ..peers import meet
from . import scenarios
from .recovery import RecoveryTests
from .stall import check_stall

needs = pytest.mark.c10d_needs
# The calls of a family stall together, so that their timeouts run side by side.
_FAMILIES = {
    "all_reduce": ("all_reduce",),
    "recv": ("recv",),
    "reduce_scatter": ("reduce_scatter_single", "reduce_scatter"),
    "rooted": ("broadcast", "gather", "reduce", "scatter"),
    "others": ("all_gather", "all_gather_single", "all_to_all_single", "barrier"),
}
_TCP = skip_if_win32(loopback.NOT_ON_WINDOWS)
_NO_DNS = pytest.mark.ranks(env=loopback.NO_DNS)
# A failed init_process_group leaves torch's count of groups one ahead of the absent rank's.
_FRESH_PROCESSES = pytest.mark.ranks(isolation="process")


@pytest.mark.ranks(2, init=False, diagnose=False, timeout=90, rules="off")
class AbstractTimeoutTest(RecoveryTests):
    """The tests of a backend's timeouts, and of what it does when a peer is absent or dead.

    A call that cannot finish must fail: not early, not much late, and never with a result. The
    tests cover the timeouts of groups, of single calls and of `Work.wait`, and also aborting a
    group and starting again, on 1 to 3 ranks. To run them, write a subclass whose name starts with
    `Test`, and set its `backend`.
    """

    backend: Backend | str | None = None
    """The backend to test, as a `Backend` or a name. With None, `--c10d-backend` chooses it."""

    @_NO_DNS
    @pytest.mark.ranks(1)
    @pytest.mark.parametrize("scheme", ["file", pytest.param("tcp", marks=_TCP)])
    def test_default_store_timeout(self, world: World, scheme: str) -> None:
        """The timeout of `init_process_group` bounds a read from the store that it makes."""
        backend = world.backend
        timeout = 0.3
        if backend.init:
            raise unsupported(f"{backend} is not made by init_process_group")
        url = loopback.file_url(world.shared_dir / "rendezvous")
        if scheme == "tcp":
            # init_process_group joins this server, where its own would listen on every interface.
            server = loopback.serve(multi_tenant=True)
            url = f"tcp://{loopback.HOST}:{server.port}"
        dist.init_process_group(
            backend.backend_string,
            init_method=url,
            rank=0,
            world_size=1,
            timeout=timedelta(seconds=timeout),
            pg_options=backend.options() if backend.options else None,
        )
        store = dist.distributed_c10d._get_default_store()
        BackgroundCall("get of a missing key", partial(store.get, "missing")).times_out(timeout)

    @pytest.mark.ranks(3)
    @needs("group_timeout", "all_reduce")
    def test_default_group_timeout(self, world: World) -> None:
        """The timeout of `init_process_group` ends a call on every rank that waits."""
        check_stall(world, scenarios.default_group, absent=0)

    @needs("group_timeout", "subgroups", "all_reduce")
    def test_subgroup_timeout(self, world: World) -> None:
        """The timeout of `new_group` ends every kind of call, whatever the default group's is."""
        check_stall(world, scenarios.subgroup_for_each_call, absent=1)

    @needs("group_timeout", "subgroups", "all_reduce")
    def test_timeout_is_per_group_and_per_call(self, world: World) -> None:
        """A group's short timeout does not affect other groups, and does not run between calls."""
        timeout = scenarios.measured_timeout(world)
        short = scenarios.short_subgroup(world, timeout, "all_reduce")
        for group, delay in ((None, timeout * 1.25), (short, timeout / 8)):
            meet(world, f"late by {delay}")
            if world.rank == 1:
                time.sleep(delay)
            tensor = torch.tensor([world.rank + 3.0], device=world.device)
            dist.all_reduce(tensor, group=group)
            assert tensor.tolist() == [7.0]

    @needs("wait_timeout")
    @pytest.mark.parametrize("family", _FAMILIES)
    def test_wait_timeout(self, world: World, family: str) -> None:
        """`Work.wait(timeout)` returns if the peer makes the call, and gives up if it does not."""
        names = [name for name in _FAMILIES[family] if world.backend.supports(name)]
        if not names:
            raise unsupported(f"{world.backend} has no {' or '.join(_FAMILIES[family])}")
        if not world.backend.supports("subgroups"):
            names = names[:1]
        check_stall(world, partial(scenarios.wait_with_timeout, names), absent=1)

    @needs("call_timeout", "all_reduce")
    @pytest.mark.filterwarnings("ignore:.*_coalesced` will be deprecated")
    def test_call_timeout(self, world: World) -> None:
        """A timeout in any call's options takes the place of the group's timeout."""
        check_stall(world, scenarios.timeout_in_options, absent=1)

    @pytest.mark.ranks(3)
    @needs("group_timeout", "all_reduce")
    def test_dead_peer(self, world: World) -> None:
        """When a peer is killed, a call that waits for it fails by the timeout at the latest."""
        check_stall(world, scenarios.default_group, absent=1, dies=True)

    @_FRESH_PROCESSES
    @needs("group_timeout", "all_reduce")
    def test_rank_0_never_arrives(self, world: World) -> None:
        """Without rank 0, making the group or else its first call fails at the timeout."""
        check_stall(world, scenarios.first_call, absent=0)

    @_TCP
    @_NO_DNS
    @_FRESH_PROCESSES
    @needs("group_timeout", "all_reduce")
    def test_rank_0_dies_with_the_store(self, world: World) -> None:
        """Losing the store's server while connecting is an error, by the timeout at the latest."""
        if world.hosts > 1:
            pytest.skip("its server listens on loopback, and the ranks are on several hosts")
        check_stall(world, scenarios.first_call_with_store_on_rank_0, absent=0, dies=True)

    @pytest.mark.ranks(3)
    @needs("monitored_barrier", "all_reduce")
    def test_monitored_barrier_names_the_absent_rank(self, world: World) -> None:
        """`monitored_barrier` passes when all ranks arrive, and otherwise fails on those that did.

        Rank 0's error names the absent rank.
        """
        timeout = scenarios.measured_timeout(world)
        dist.monitored_barrier(timeout=timedelta(seconds=30))
        since = time.monotonic()
        meet(world, "ready")
        if world.rank != 2:
            barrier = partial(dist.monitored_barrier, timeout=timedelta(seconds=timeout))
            error = BackgroundCall("monitored_barrier", barrier).times_out(timeout, since=since)
            if world.rank == 0:
                assert re.search(r"(?i)\branks?\W+2\b", str(error)), "the error must name rank 2"
        meet(world, "over")
