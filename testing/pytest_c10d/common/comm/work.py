"""Tests of `Work`, the handle that an asynchronous call returns."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ... import World
from .. import peers
from ..compare import assert_values
from .kit.call import FROM_ROOT, RETURNING_WORK, TRANSFERS
from .kit.exchange import Exchange
from .kit.marks import each, needing
from .kit.party import Party

_SECONDS_TO_COMPLETE = 0.7


class WorkTests:
    """Tests of waiting for a handle, polling it, using its future, and abandoning it."""

    @each([*RETURNING_WORK, *TRANSFERS])
    def test_is_completed_waits_for_peer(self, world: World, operation: str) -> None:
        """`is_completed()` is false as long as the data cannot have come."""
        party = Party(world)
        exchange = _warmed_up(party, operation)
        party.share()
        if party.rank == 1:
            # This wait has a limit, since a backend may block rank 0 even in an asynchronous call.
            peers.hear(world, "looked", seconds=0.2)
            peers.tell(world, "coming")
        exchange.start()
        if party.rank == 0:
            early = peers.soon(lambda: _completed(exchange.works), 0.01)
            early = early and not peers.heard(world, "coming")
            peers.tell(world, "looked")
            assert not early, f"{exchange} is_completed() on rank 0 before rank 1 has called it"
        exchange.wait()
        exchange.check()

    @each(["recv"])
    def test_irecv_returns_before_the_send(self, world: World, operation: str) -> None:
        """`irecv` does not wait for its message, once the two ranks are connected."""
        party = Party(world)
        exchange = _warmed_up(party, operation)
        party.share()
        has_returned = party.rank == 0 or peers.hear(world, "returned", seconds=peers.PATIENCE)
        exchange.start()
        if party.rank == 0:
            peers.tell(world, "returned")
        exchange.wait()
        exchange.check()
        assert has_returned, "rank 0's irecv did not return until rank 1 had sent"

    @each([*RETURNING_WORK, *TRANSFERS])
    def test_is_completed_after_wait(self, world: World, operation: str) -> None:
        """`is_completed()` is true once `wait()` has returned and the device has caught up."""
        exchange = _warmed_up(Party(world), operation)
        exchange.start()
        works = list(exchange.works)
        exchange.wait()
        _synchronize(world)
        exchange.check()
        assert _completed(works), f"{exchange} is not is_completed() after wait()"

    @each([*RETURNING_WORK, "recv"])
    def test_is_completed_by_polling(self, world: World, operation: str) -> None:
        """`is_completed()` becomes true without a `wait()`, and the outputs are then final."""
        party = Party(world)
        exchange = _warmed_up(party, operation)
        party.let_be_late(1)
        exchange.start()
        if party.rank == 1:
            peers.tell(world, "started")
        peers.hear(world, "started")
        if not peers.soon(lambda: _completed(exchange.works), _SECONDS_TO_COMPLETE):
            raise AssertionError(f"{exchange} is never is_completed() unless it is waited for")
        if world.device.type != "cpu":
            # Only `wait` orders the caller's stream after the backend's.
            exchange.wait()
        exchange.check()
        exchange.wait()

    @each([*RETURNING_WORK, "recv"])
    def test_wait_twice(self, world: World, operation: str) -> None:
        """A second `wait()` returns, and leaves alone what the caller has since written."""
        exchange = _warmed_up(Party(world), operation)
        exchange.start()
        works = list(exchange.works)
        exchange.wait()
        exchange.check()
        for work in works:
            # A wait that would block fails by this timeout and not by the test's deadline.
            timeout = [timedelta(seconds=0.5)] if world.backend.supports("wait_timeout") else []
            work.wait(*timeout)
        exchange.check_left_alone()

    @pytest.mark.ranks(isolation="none")
    @pytest.mark.parametrize(
        "operation", [pytest.param(name, marks=needing(name)) for name in RETURNING_WORK]
    )
    def test_future(self, world: World, operation: str) -> None:
        """The handle's future completes once the outputs are final, and runs chained callbacks."""
        party = Party(world)
        exchange = _warmed_up(party, operation)
        party.let_be_late(1)
        exchange.start()
        [work] = exchange.works
        if not world.backend.supports(operation, "futures"):
            exchange.wait()
            party.confirm_unsupported([operation, "futures"], work.get_future)
        outputs = [buffer.tensor for buffer in exchange.outputs]
        future = work.get_future().then(lambda _: [tensor.clone() for tensor in outputs])
        seen = future.then(lambda earlier: earlier.value()).wait()
        # A rank that is not the root may get a future with no tensors. On a GPU such a future does
        # not wait until the inputs have been used.
        exchange.wait()
        exchange.check()
        for tensor, buffer in zip(seen, exchange.outputs, strict=True):
            assert_values(tensor, buffer.values(), f"{exchange}, as the future's callback saw it")

    @each(["all_reduce", "broadcast"], "futures")
    def test_future_value(self, world: World, operation: str) -> None:
        """The future's value is the list of outputs, which communication hooks rely on."""
        party = Party(world)
        exchange = _warmed_up(party, operation)
        party.let_be_late(1)
        exchange.start()
        value = [tensor.clone() for tensor in exchange.works[0].get_future().wait()]
        exchange.wait()
        [tensor] = exchange.tensors()
        assert len(value) == 1, f"{exchange}: the future holds {len(value)} tensors"
        assert_values(value[0], tensor, f"{exchange}, the future's value")
        exchange.check()

    @pytest.mark.ranks(diagnose=False)
    @needing("all_reduce")
    def test_all_reduce_abandoned(self, world: World) -> None:
        """Calls whose handles and tensors were dropped still pair up, and let the group end."""
        party = Party(world)
        party.let_be_late(1)
        for seed in range(100):
            party.prepare(party.call("all_reduce", async_op=True, seed=seed)).start()
        party.check(party.call("all_reduce"))
        world.destroy_group()


def _warmed_up(party: Party, operation: str) -> Exchange:
    """Prepares an asynchronous call in which rank 0 needs data from rank 1.

    It first makes the same call synchronously, so that the ranks are already connected.
    """
    __tracebackhide__ = True
    call = party.call(operation, root=int(operation in FROM_ROOT))
    party.check(call)
    return party.prepare(call.but(async_op=True))


def _completed(works: list[dist.Work]) -> bool:
    return all(work.is_completed() for work in works)


def _synchronize(world: World) -> None:
    if world.device.type != "cpu":
        torch.get_device_module(world.device).synchronize()
