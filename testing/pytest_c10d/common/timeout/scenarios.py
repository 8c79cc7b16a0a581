"""The scenarios that provoke each kind of timeout.

A scenario runs on every rank. It makes the groups, and returns a `Stall` with the calls that an
absent rank will hold up.
"""

import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from ... import World
from .. import calls, loopback
from ..peers import meet
from .stall import Stall

CALL_TIMEOUT = 0.2
_LEAST_GROUP_TIMEOUT = 0.8
_HEADROOM = 5


def measured_timeout(world: World) -> float:
    """Makes the default group, and returns a short timeout that is long enough to make a group.

    All ranks get the same value. It is measured because a group's timeout also bounds connecting,
    which takes longer on a GPU or a loaded machine.
    """
    meet(world, "measuring")
    started = time.monotonic()
    world.init_group()
    calls.complete("all_reduce", world)
    world.store.set(f"took/{world.rank}", str(time.monotonic() - started))
    slowest = max(float(world.store.get(f"took/{rank}")) for rank in range(world.size))
    return round(max(_LEAST_GROUP_TIMEOUT, _HEADROOM * slowest), 2)


def short_subgroup(world: World, timeout: float, name: str) -> Any:
    """Returns a new group of all ranks with this timeout, connected by making the named call."""
    meet(world, name)
    group = world.new_group(timeout=timedelta(seconds=timeout))
    calls.complete(name, world, group)
    return group


def default_group(world: World) -> Stall:
    """Prepares an all_reduce in a default group that has a short timeout."""
    timeout = measured_timeout(world)
    meet(world, "measured")
    world.destroy_group()
    meet(world, "destroyed")
    store = dist.PrefixStore("short", world.store)
    world.init_group(store=store, timeout=timedelta(seconds=timeout))
    all_reduce = partial(calls.complete, "all_reduce", world)
    all_reduce()
    return Stall(timeout, {"all_reduce": all_reduce})


def subgroup_for_each_call(world: World) -> Stall:
    """Prepares every supported call, each in its own subgroup that has a short timeout.

    The calls share no group, because a timeout may ruin the group.
    """
    timeout = measured_timeout(world)
    stalled = {
        name: partial(calls.complete, name, world, short_subgroup(world, timeout, name))
        for name in calls.NAMES
        if world.backend.supports(name)
    }
    return Stall(timeout, stalled)


def wait_with_timeout(names: Sequence[str], world: World) -> Stall:
    """Prepares the named calls as async calls whose `Work.wait` has a short timeout.

    A single call uses the default group. Several calls each get a group of their own.
    """

    def wait(name: str, group: object, seconds: float = CALL_TIMEOUT) -> None:
        work = calls.start(name, world, group, async_op=True)
        if work.wait(timedelta(seconds=seconds)) is False:
            raise TimeoutError("wait returned False")

    world.init_group()
    stalled = {}
    for name in names:
        group = world.new_group() if len(names) > 1 else None
        wait(name, group, seconds=60)
        stalled[f"Work.wait of {name}"] = partial(wait, name, group)
    return Stall(CALL_TIMEOUT, stalled, made_up_later=True)


def timeout_in_options(world: World) -> Stall:
    """Prepares every supported call with a short timeout in its options.

    Each call has its own group, because a timeout may ruin the group. Without subgroups, only
    all_reduce is prepared. A receive is left out, since it has no options.
    """
    world.init_group()
    has_subgroups = world.backend.supports("subgroups")
    names = (
        sorted({*calls.NAMES, "all_reduce_coalesced"} - {"recv"})
        if has_subgroups
        else ["all_reduce"]
    )
    timeout = timedelta(seconds=CALL_TIMEOUT)
    stalled = {}
    for name in names:
        if world.backend.supports(name, "call_timeout"):
            group = world.new_group() if has_subgroups else dist.group.WORLD
            calls.complete(name, world, group)
            call = partial(calls.complete_within, timeout, name, world, group)
            stalled[f"{name} with a timeout in its options"] = call
    return Stall(CALL_TIMEOUT, stalled)


def shortened_timeout(world: World) -> Stall:
    """Prepares an all_reduce in a group whose timeout `set_timeout` has shortened."""
    world.init_group()
    all_reduce = partial(calls.complete, "all_reduce", world)
    all_reduce()
    meet(world, "connected")
    # Newer releases of torch have `set_timeout` as a function too.
    owner: Any = dist if hasattr(dist, "set_timeout") else dist.group.WORLD
    owner.set_timeout(timedelta(seconds=CALL_TIMEOUT))
    return Stall(CALL_TIMEOUT, {"all_reduce after set_timeout": all_reduce})


def first_call(world: World) -> Stall:
    """Prepares making the default group on a FileStore, and the group's first call."""
    return _joining(world, dist.FileStore(str(world.shared_dir / "rendezvous"), -1))


def first_call_with_store_on_rank_0(world: World) -> Stall:
    """Prepares making the default group on a TCPStore that rank 0 serves, and its first call."""
    if world.rank == 0:
        store = loopback.serve()
        world.store.set("port", str(store.port))
    else:
        store = dist.TCPStore(loopback.HOST, int(world.store.get("port")))
    return _joining(world, store)


def _joining(world: World, store: dist.Store) -> Stall:
    """Prepares making the default group and using it, as one call.

    A backend may connect in init_process_group, or not until its first call.
    """
    timeout = timedelta(seconds=_LEAST_GROUP_TIMEOUT)
    # init_process_group sets this timeout too, on a store that it makes itself.
    store.set_timeout(timeout)

    def join() -> None:
        world.init_group(store=store, timeout=timeout)
        calls.complete("all_reduce", world)

    return Stall(_LEAST_GROUP_TIMEOUT, {"making the group and using it": join})
