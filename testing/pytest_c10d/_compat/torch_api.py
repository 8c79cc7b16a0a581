"""The runner's uses of torch's private API. tests/framework/_compat checks each use."""

import contextlib
import functools
import pickle
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

_UNUSED_TAG = 2**31 - 1
_MESH_MODULES = ("torch.distributed.tensor", "torch.distributed.device_mesh")
_CACHED = type(functools.cache(int))
_unpickle = pickle.loads


def sequence_number(group: Any) -> int | None:
    """Returns how many calls the backend has had on this group, from Python or C++.

    Returns None if the backend does not count its calls.
    """
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError, NotImplementedError):
        return None


def group_timeout(group: Any) -> float | None:
    """Returns the group's present timeout in seconds, or None if its backend does not tell."""
    try:
        backends = [group._get_backend(device) for device in group._device_types]
        return min(float(backend.options._timeout.total_seconds()) for backend in backends)
    except (RuntimeError, AttributeError, TypeError, ValueError):
        return None


def unfinished_collectives() -> list[tuple[str, int, str]]:
    """Returns the collectives that the Flight Recorder has as unfinished, oldest first.

    Each collective has its group's name, its sequence number and the name of its operation.
    """
    import torch

    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)
    # Stack frames are left out, because the first dump with them spends seconds on imports.
    entries = _unpickle(dump(True, False, False)).get("entries", []) if dump else []
    return [
        (entry["process_group"][0], entry["collective_seq_id"], entry["profiling_name"])
        for entry in entries
        if not entry["retired"] and not entry["is_p2p"]
    ]


def hang_up() -> None:
    """Breaks this process's connections in every group, so that each waiting peer raises."""
    import torch.distributed as dist

    for group in list(dist.distributed_c10d._world.pg_map):
        close_gloos_connections(group)
        # A backend that cannot abort leaves its peers waiting, and the controller stops them.
        with contextlib.suppress(Exception):
            group.abort()


def close_gloos_connections(group: Any) -> None:
    """Closes the connections of a group's gloo backend, if the group has one.

    Gloo cannot abort, but it closes all its connections when a wait times out.
    """
    import torch
    import torch.distributed as dist

    backend: Any = None
    with contextlib.suppress(Exception):
        backend = group._get_backend(torch.device("cpu"))
    if dist.is_gloo_available() and issubclass(type(backend), dist.ProcessGroupGloo):
        for peer in set(range(backend.size())) - {backend.rank()}:
            with contextlib.suppress(RuntimeError):
                buffer = [torch.empty(1, device="cpu")]
                backend.recv(buffer, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def mesh_dimension(description: str | None) -> str:
    """Returns the name of the mesh dimension that a group's description refers to.

    An unnamed dimension has a name such as "dim_0". The result is empty if the group is not a
    mesh's.
    """
    if description and description.startswith("mesh_") and description != "mesh_default":
        return str(description).removeprefix("mesh_")
    return ""


def forget_meshes() -> None:
    """Clears torch's caches that hold device meshes.

    The caches mistake a new mesh for an equal old one, and would go on using the old mesh's groups.
    """
    import torch

    for name, module in list(sys.modules.items()):
        if name.startswith(_MESH_MODULES):
            classes = (vars(one) for one in vars(module).values() if isinstance(one, type))
            for names in (vars(module), *classes):
                for value in list(names.values()):
                    cached = getattr(value, "__func__", value)
                    if isinstance(cached, _CACHED):
                        cached.cache_clear()
            vars(module).get("_planner_cache", {}).clear()
    if tensors := sys.modules.get("torch.distributed.tensor"):
        tensors.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
        torch._C._clear_DTensor_sharding_propagator_cache()
        if "torch._dynamo" in sys.modules:
            # Compiled code holds the names of a mesh's groups.
            torch.compiler.reset()


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keeps `torch.compile` out of a function and what it calls, without importing dynamo."""
    import torch

    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
