"""Calls that rank 0 cannot finish without the last rank."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ... import World
from .. import compat
from ..devices import synchronize

NAMES = (
    *("all_gather", "all_gather_single", "all_reduce", "all_to_all_single", "barrier", "broadcast"),
    *("gather", "recv", "reduce", "reduce_scatter", "reduce_scatter_single", "scatter"),
)


def start(name: str, world: World, group: Any = None, *, async_op: bool = False) -> Any:
    """Make this rank's part of the call. Gives its Work, if it is async."""
    last = world.size - 1
    one = torch.ones(world.size, device=world.device)
    each = [torch.ones_like(one) for _ in range(world.size)]
    flat = torch.cat(each)
    how: dict[str, Any] = {"group": group, "async_op": async_op}

    def transfer() -> Any:
        if world.rank == last:
            return (dist.isend if async_op else dist.send)(one, 0, group)
        return (dist.irecv if async_op else dist.recv)(one, last, group)

    calls: dict[str, Callable[[], Any]] = {
        "all_gather": lambda: dist.all_gather(each, one, **how),
        "all_gather_single": lambda: compat.function(name)(flat, one, **how),
        "all_reduce": lambda: dist.all_reduce(one, **how),
        "all_to_all_single": lambda: dist.all_to_all_single(each[0], one, **how),
        "barrier": lambda: dist.barrier(**how),
        "broadcast": lambda: dist.broadcast(one, last, **how),
        "gather": lambda: dist.gather(one, each if world.rank == 0 else None, 0, **how),
        "recv": transfer,
        "reduce": lambda: dist.reduce(one, 0, **how),
        "reduce_scatter": lambda: dist.reduce_scatter(one, each, **how),
        "reduce_scatter_single": lambda: compat.function(name)(one, flat, **how),
        "scatter": lambda: dist.scatter(one, each if world.rank == last else None, last, **how),
    }
    return calls[name]()


def complete(name: str, world: World, group: Any = None) -> None:
    start(name, world, group)
    synchronize(world)
