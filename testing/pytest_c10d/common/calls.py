"""Simple calls of each operation, for tests that check when a call ends and not its values.

Rank 0 cannot finish any of these calls without the last rank.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import World
from . import compat
from .devices import synchronize

NAMES = (
    "all_gather",
    "all_gather_single",
    "all_reduce",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "scatter",
)


def start(
    name: str, world: World, group: Any = None, *, async_op: bool = False, length: int = 0
) -> Any:
    """Makes this rank's part of the named call, and returns its `Work` if `async_op` is set."""
    last = world.size - 1
    one = torch.ones(length or world.size, device=world.device)
    flat = one.new_zeros(world.size * len(one))
    each = list(flat.chunk(world.size))
    how: dict[str, Any] = {"group": group, "async_op": async_op}

    def transfer() -> Any:
        if world.rank == last:
            return (dist.isend if async_op else dist.send)(one, 0, group)
        return (dist.irecv if async_op else dist.recv)(one, last, group)

    calls: dict[str, Callable[[], Any]] = {
        "all_gather": lambda: dist.all_gather(each, one, **how),
        "all_gather_single": lambda: compat.function(name)(flat, one, **how),
        "all_reduce": lambda: dist.all_reduce(one, **how),
        "all_reduce_coalesced": lambda: dist.all_reduce_coalesced(each, **how),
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


def complete(name: str, world: World, group: Any = None, *, length: int = 0) -> None:
    """Makes this rank's part of the named call, and waits until the device has finished it."""
    start(name, world, group, length=length)
    synchronize(world)


def complete_within(timeout: timedelta, name: str, world: World, group: Any) -> None:
    """Makes the named call through the group's own method, with the timeout in its options."""
    one = torch.ones(world.size, device=world.device)
    each = [torch.ones_like(one) for _ in range(world.size)]
    flat = torch.cat(each)
    last = world.size - 1
    # Each entry has the method's names (newest first), its kind of options, its root and tensors.
    methods, kind, root, arguments = {
        "all_gather": ("allgather", "Allgather", None, ([each], [one])),
        "all_gather_single": ("all_gather_single _allgather_base", "Allgather", None, (flat, one)),
        "all_reduce": ("allreduce", "Allreduce", None, ([one],)),
        "all_reduce_coalesced": ("allreduce_coalesced", "AllreduceCoalesced", None, (each,)),
        "all_to_all_single": (
            "all_to_all_single alltoall_base",
            "AllToAll",
            None,
            (each[0], one, [], []),
        ),
        "barrier": ("barrier", "Barrier", None, ()),
        "broadcast": ("broadcast", "Broadcast", last, ([one],)),
        "gather": ("gather", "Gather", 0, ([each] if world.rank == 0 else [], [one])),
        "reduce": ("reduce", "Reduce", 0, ([one],)),
        "reduce_scatter": ("reduce_scatter", "ReduceScatter", None, ([one], [each])),
        "reduce_scatter_single": (
            "reduce_scatter_single _reduce_scatter_base",
            "ReduceScatter",
            None,
            (one, flat),
        ),
        "scatter": ("scatter", "Scatter", last, ([one], [each] if world.rank == last else [])),
    }[name]
    options = getattr(dist.distributed_c10d, f"{kind}Options")()
    options.timeout = timeout
    if root is not None:
        options.rootRank = root
    if name == "barrier":
        options.device = world.device
    method = next(one for one in methods.split() if hasattr(dist.ProcessGroup, one))
    getattr(group, method)(*arguments, options).wait()
    synchronize(world)


def on_the_device(world: World) -> dict[str, Any]:
    """Returns the keyword arguments that tell a barrier which device to use.

    Without them, torch warns that it has to guess the device.
    """
    return {} if world.device.type == "cpu" else {"device_ids": [world.device.index]}
