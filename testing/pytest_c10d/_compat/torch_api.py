"""The runner's uses of torch's private API. tests/framework/_compat checks each."""

import contextlib
import functools
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

_GROUP_MAKER = "_new_process_group_helper"
"""In `distributed_c10d`: every rank calls it for every group, the default one included."""
_UNUSED_TAG = 2**31 - 1
_MESH_MODULES = ("torch.distributed.tensor", "torch.distributed.device_mesh")
_CACHED = type(functools.cache(int))
_unpickle = pickle.loads


def sequence_number(group: Any) -> int | None:
    """How many calls the backend has had on this group, from Python or C++, if it counts them."""
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError, NotImplementedError):
        return None


def group_timeout(group: Any) -> float | None:
    """The group's timeout as it is now, in seconds, if its backend tells."""
    try:
        backends = [group._get_backend(device) for device in group._device_types]
        return min(float(backend.options._timeout.total_seconds()) for backend in backends)
    except (RuntimeError, AttributeError, TypeError, ValueError):
        return None


def unfinished_collectives() -> list[tuple[str, int, str]]:
    """From the Flight Recorder, oldest first: group name, sequence number, operation."""
    import torch

    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)
    # Without stack frames, whose first dump imports for seconds.
    entries = _unpickle(dump(True, False, False)).get("entries", []) if dump else []
    return [
        (entry["process_group"][0], entry["collective_seq_id"], entry["profiling_name"])
        for entry in entries
        if not entry["retired"] and not entry["is_p2p"]
    ]


def hang_up() -> None:
    """Break this process's connections in every group, so that whoever waits on one raises."""
    import torch
    import torch.distributed as dist

    for group in list(dist.distributed_c10d._world.pg_map):
        backend: Any = None
        with contextlib.suppress(Exception):
            backend = group._get_backend(torch.device("cpu"))
        if dist.is_gloo_available() and issubclass(type(backend), dist.ProcessGroupGloo):
            # Gloo cannot abort, but closes all its connections when a wait times out.
            for peer in set(range(backend.size())) - {backend.rank()}:
                with contextlib.suppress(RuntimeError):
                    buffer = [torch.empty(1, device="cpu")]
                    backend.recv(buffer, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        # A backend that cannot abort leaves its peers waiting, and the controller stops them.
        with contextlib.suppress(Exception):
            group.abort()


def future_class() -> type:
    import torch

    return torch._C.Future


def is_in_backward() -> bool:
    import torch

    return bool(torch._C._current_graph_task_id() != -1)


def watch_group_making(begin: Callable[..., Any], end: Callable[[Any, Any], None]) -> None:
    """`begin` gets name, ranks, size, rank, timeout, store, backend and description.

    `end` gets its result, and the group.
    """
    from torch.distributed import distributed_c10d

    make = getattr(distributed_c10d, _GROUP_MAKER)
    signature = inspect.signature(make)
    names = (
        *("group_name", "global_ranks_in_group", "group_size", "group_rank", "timeout", "store"),
        *("backend", "group_desc"),
    )

    @functools.wraps(make)
    def watched(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        begun = begin(*map(signature.bind(*args, **kwargs).arguments.get, names))
        made = [None]
        try:
            return (made := make(*args, **kwargs))
        finally:
            end(begun, made[0])

    setattr(distributed_c10d, _GROUP_MAKER, watched)


def mesh_dimension(description: str | None) -> str:
    """From a group's description: its name, "dim_0" if it has none, or empty for no mesh's."""
    is_a_meshs = description and description.startswith("mesh_") and description != "mesh_default"
    return str(description).removeprefix("mesh_") if is_a_meshs else ""


def forget_meshes() -> None:
    """Caches take a new mesh for an equal old one, and would go on using the old one's groups."""
    import torch

    for name, module in list(sys.modules.items()):
        if name.startswith(_MESH_MODULES):
            classes = (vars(one) for one in vars(module).values() if isinstance(one, type))
            for names in (vars(module), *classes):
                for value in list(names.values()):
                    if isinstance(cached := getattr(value, "__func__", value), _CACHED):
                        cached.cache_clear()
            vars(module).get("_planner_cache", {}).clear()
    if tensors := sys.modules.get("torch.distributed.tensor"):
        tensors.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
        torch._C._clear_DTensor_sharding_propagator_cache()
        if "torch._dynamo" in sys.modules:
            # Compiled code holds the names of a mesh's groups.
            torch.compiler.reset()


def watch_rendezvous(find: Callable[[int, int], Any]) -> None:
    """For env:// and tcp://. `find` gets the port and the size, and gives a store or None."""
    module: Any = sys.modules["torch.distributed.rendezvous"]
    create = module._create_c10d_store

    def create_store(host: str, port: int, rank: int, size: int, *args: Any, **more: Any) -> Any:
        __tracebackhide__ = True
        store = find(port, size)
        return create(host, port, rank, size, *args, **more) if store is None else store

    module._create_c10d_store = create_store
    # Otherwise code that picks a port of its own would wait for an agent to serve it.
    module._torchelastic_use_agent_store = lambda: False


def replace_debugger(make: Callable[[], Any]) -> None:
    """The one of `torch.distributed.breakpoint`, whose name differs between releases."""
    vars(sys.modules["torch.distributed"]).update(_make_distributed_pdb=make, _DistributedPdb=make)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep `torch.compile` out of a function and what it calls, without importing dynamo."""
    import torch

    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def keep_gloo_on_loopback() -> None:
    """Have new gloo groups listen there. On Windows no variable can ask for that."""
    from torch.distributed import distributed_c10d

    if sys.platform != "win32" or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    module: Any = distributed_c10d
    gloo, make = module.ProcessGroupGloo, getattr(module, _GROUP_MAKER)

    class Bound(gloo):  # type: ignore[misc, valid-type]
        """Gloo, listening on loopback."""

        def __init__(self, store: Any, rank: int, size: int, timeout: Any, **more: Any) -> None:
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname="127.0.0.1")]
            options._timeout = timeout
            # Such as enable_reconfigure. One that the options lack raises, and is not lost.
            for name, value in more.items():
                setattr(options, name, value)
            super().__init__(store, rank, size, options)

    @functools.wraps(make)
    def make_bound(*args: Any, **kwargs: Any) -> Any:
        # Only meanwhile: torch also uses the name to recognise gloo groups that C++ hands back.
        module.ProcessGroupGloo = Bound
        try:
            return make(*args, **kwargs)
        finally:
            module.ProcessGroupGloo = gloo

    setattr(module, _GROUP_MAKER, make_bound)
