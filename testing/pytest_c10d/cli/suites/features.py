"""The smallest use of each feature on two ranks, for `discover` to see whether it is refused."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pytest_c10d import World
from pytest_c10d.common import compat


class Use(NamedTuple):
    """How to use one feature, what the result must be, and what the feature builds on."""

    run: Callable[[World], object]
    wanted: object = None
    """What `run` returns on each rank."""
    operations: tuple[str, ...] = ()
    """The operations that the feature builds on. Each is on float32 unless it ends in "+dtype"."""
    features: tuple[str, ...] = ()
    """The other features that the feature builds on."""


def _mine(world: World) -> torch.Tensor:
    """Returns this rank's input: two elements, each equal to the rank plus one."""
    return torch.full((2,), world.rank + 1.0, device=world.device)


def _barrier(world: World) -> None:
    dist.barrier(device_ids=None if world.device.type == "cpu" else [world.device.index])


def _monitored_barrier(world: World) -> None:
    dist.monitored_barrier(timeout=timedelta(seconds=30))


def _subgroups(world: World) -> int:
    return dist.get_world_size(world.new_group([0, 1]))


def _sparse(world: World) -> object:
    tensor = _mine(world).to_sparse()
    dist.all_reduce(tensor)
    return tensor.to_dense().tolist()


def _objects(world: World) -> object:
    objects = [f"from {world.rank}"]
    dist.broadcast_object_list(objects, src=1)
    return objects


def _tags(world: World) -> object:
    tensor = _mine(world)
    transfer = dist.send if world.rank else dist.recv
    transfer(tensor, 1 - world.rank, tag=7)
    return tensor.tolist()


def _any_source(world: World) -> object:
    room = torch.zeros(2, device=world.device)
    peer = 1 - world.rank
    sending: Any = dist.isend(_mine(world), peer)
    try:
        dist.recv(room)
    except Exception:
        # The peer's message is received anyway, so that a refusal leaves no send waiting.
        dist.recv(room, peer)
        raise
    finally:
        sending.wait()
    return (room + _mine(world)).tolist()


def _future(world: World) -> None:
    work = dist.all_reduce(_mine(world), async_op=True)
    work.wait()
    work.get_future()


def _functional(name: str, *arguments: object) -> Use:
    """Returns the use of the functional collective with the given name."""

    def run(world: World) -> None:
        import torch.distributed._functional_collectives as functional

        # The sum waits for the collective. Checking the result is left to the conformance suite.
        compat.function(name, functional)(_mine(world), *arguments, dist.group.WORLD).sum()

    return Use(run, operations=(name,))


def _ddp(world: World, hook: "dist.BuiltinCommHookType | None" = None) -> object:
    model = torch.nn.Linear(2, 1, bias=False, device=world.device)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    if hook is not None:
        wrapped._register_builtin_comm_hook(hook)
    wrapped(_mine(world)).backward()
    return None if model.weight.grad is None else model.weight.grad.tolist()


def _ddp_cpp_hooks(world: World) -> object:
    hooks = dist.BuiltinCommHookType
    return [_ddp(world, hook) for hook in (hooks.ALLREDUCE, hooks.FP16_COMPRESS)]


def _device_mesh(world: World) -> int:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(world.new_group([0, 1]), world.device.type).size()


def _init_device_mesh(world: World) -> int:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(world.device.type, (1, 2)).size()


_FOR_DDP = ("all_reduce", "all_gather", "broadcast")
USES = {
    "barrier": Use(_barrier),
    "monitored_barrier": Use(_monitored_barrier),
    "subgroups": Use(_subgroups, 2),
    "sparse": Use(_sparse, [3.0, 3.0], ("all_reduce",)),
    "objects": Use(_objects, ["from 1"], ("broadcast+uint8", "broadcast+int64")),
    "tags": Use(_tags, [2.0, 2.0], ("send",)),
    "any_source": Use(_any_source, [3.0, 3.0], ("send",)),
    "all_reduce+futures": Use(_future, None, ("all_reduce",)),
    "all_reduce+functional": _functional("all_reduce", "sum"),
    "broadcast+functional": _functional("broadcast", 1),
    "all_gather_single+functional": _functional("all_gather_single", 0),
    "reduce_scatter_single+functional": _functional("reduce_scatter_single", "sum", 0),
    "all_to_all_single+functional": _functional("all_to_all_single", None, None),
    "ddp": Use(_ddp, [[1.5, 1.5]], _FOR_DDP, ("all_reduce+futures",)),
    "ddp_cpp_hooks": Use(
        _ddp_cpp_hooks,
        [[[1.5, 1.5]]] * 2,
        (*_FOR_DDP, "all_reduce+float16"),
        ("all_reduce+futures", "ddp"),
    ),
    "device_mesh": Use(_device_mesh, 2, features=("subgroups",)),
    "init_device_mesh": Use(_init_device_mesh, 2, features=("subgroups",)),
}
