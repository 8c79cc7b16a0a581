"""The smallest use of each optional interface on two ranks, for `discover`.

Each use starts with no process group. An interface counts as unsupported only if its use raises an
error that says "not supported".
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pytest_c10d import World
from pytest_c10d.common import peers
from pytest_c10d.common.blocking import BackgroundCall
from pytest_c10d.common.devices import init_with_device_id, obstacle_to_splitting, select_device


def _started(world: World) -> Any:
    """Makes the default group, runs one all_reduce on it, and returns the group."""
    world.init_group()
    _sum(world)
    return dist.group.WORLD


def _sum(world: World) -> None:
    select_device(world)
    tensor = torch.ones(2, device=world.device)
    dist.all_reduce(tensor)
    tensor.tolist()


def _abort(world: World) -> None:
    """Checks that `abort` frees a call that is stuck.

    torch's default `abort` does nothing and raises nothing, so only a stuck call shows whether a
    backend has its own.
    """
    group = _started(world)
    peers.meet(world, "connected")
    if world.rank == 0:
        stuck = BackgroundCall("all_reduce", lambda: _sum(world))
        stuck.check_blocked("the peer has not made the call")
        is_freed = False
        try:
            BackgroundCall("abort", group.abort).result()
            is_freed = stuck.ends_within(peers.PATIENCE)
        finally:
            peers.share(world, "freed", "yes" * is_freed)
            stuck.ends_within(peers.PATIENCE)
    else:
        is_freed = any((peers.share(world, "freed") or {}).values())
        if not is_freed:
            _sum(world)
        group.abort()
    if not is_freed:
        raise NotImplementedError("abort leaves a call stuck")


def _coalescing(world: World, device: torch.device | None = None) -> None:
    _started(world)
    with dist.distributed_c10d._coalescing_manager(device=device):
        for _ in range(2):
            dist.all_reduce(torch.ones(2, device=world.device))


def _completion_hooks(world: World) -> None:
    group = _started(world)
    group._enable_collectives_timing()
    group._register_on_completion_hook(lambda _: None)


def _bound(world: World) -> None:
    """Makes a default group that is bound to this rank's device, and runs one all_reduce on it."""
    if world.backend.init or world.device.type == "cpu":
        raise NotImplementedError("torch binds only its own groups, and only to an accelerator")
    init_with_device_id(world, world.device)
    _sum(world)


def _split(world: World) -> None:
    if obstacle := obstacle_to_splitting(world):
        raise NotImplementedError(obstacle)
    if world.device.type == "cpu":
        _started(world)
    else:
        _bound(world)
    dist.distributed_c10d.split_group(None, [[0, 1]])


def _shrink(world: World) -> None:
    """Asks the backend whether it can shrink, as torch does. A real shrink would drop a rank."""
    inner = _started(world)._get_backend(world.device)
    if not getattr(inner, "supports_shrinking", False):
        raise NotImplementedError("the backend says that it cannot shrink")


USES: dict[str, Callable[[World], object]] = {
    "abort": _abort,
    "coalescing": _coalescing,
    "completion_hooks": _completion_hooks,
    "device_coalescing": lambda world: _coalescing(world, world.device),
    "device_id": _bound,
    "sequence_numbers": lambda world: _started(world)._get_sequence_number_for_group(),
    "set_timeout": lambda world: _started(world).set_timeout(timedelta(minutes=1)),
    "shrink": _shrink,
    "split": _split,
}
