"""Makes the groups that ask for NCCL. They are made on gloo, and keep NCCL's name."""

import collections
import functools
import inspect
import os
import types
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from .._compat import patches, torch_api
from ..backends import machine
from . import callers, errors, gpus, queues
from .places import Lately
from .torch_parts import Function, refusing, with_arguments

groups: "weakref.WeakKeyDictionary[Any, NcclGroup]" = weakref.WeakKeyDictionary()
"""What this rank knows of each process group that has asked for NCCL."""


class NcclGroup:
    """What this rank knows of a group that has asked for NCCL."""

    def __init__(self, store: dist.Store, rank: int, takes_the_cpu: bool) -> None:
        self.takes_the_cpu = takes_the_cpu
        """Whether the group also has a backend for CPU tensors, as with "cpu:gloo,cuda:nccl"."""
        self.transfers = 0
        """How many sends and receives this rank has made with its peers."""
        self.queue = queues.Queue()
        self.to_itself: dict[str, collections.deque[Tensor]] = collections.defaultdict(
            collections.deque
        )
        """The tensors of this rank's unmatched sends to itself and receives from itself."""
        self._store = store
        self._rank = rank
        self._gpus: list[int] = []

    def use(self, index: int) -> None:
        """Claims a GPU in the group's store, and raises as NCCL does if another rank has it."""
        __tracebackhide__ = True
        if index in self._gpus:
            return
        node = os.environ.get("GROUP_RANK", "0")
        number = gpus.visible()[index]
        # A rank's second GPU is in another communicator.
        key = f"pretend/{len(self._gpus)}/{node}/{number}"
        owner = int(self._store.compare_set(key, "", str(self._rank)))
        if owner != self._rank:
            first, second = sorted((owner, self._rank))
            raise errors.as_on_gpus(
                f"Duplicate GPU detected: ranks {first} and {second} of the group are both on GPU "
                f"{number}. Give each its own, with torch.cuda.set_device(LOCAL_RANK) and tensors "
                "on that device",
                dist.DistBackendError,
            )
        self._gpus.append(index)


def install() -> None:
    """Patches the functions that make, split and abort groups, or that look inside them."""
    c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    patches.replace(c10d, "_new_process_group_helper", _making_on_gloo)
    patches.replace(c10d, "_get_object_coll_device", _staging_on_the_gpu)
    for module in (dist, c10d):
        patches.replace(module, "split_group", with_arguments(_split_as_gloo))
        if hasattr(module, "shrink_group"):
            patches.replace(module, "shrink_group", refusing("shrink_group"))
    patches.replace(c10d, "_get_split_source", lambda _: lambda *args: None)
    for module in (dist, c10d):
        module.is_nccl_available = callers.answering(lambda: True, False)  # type: ignore[attr-defined]
        if not hasattr(module, "ProcessGroupNCCL"):
            module.ProcessGroupNCCL = _ProcessGroupNCCL  # type: ignore[attr-defined]
    wrap = functools.partial(patches.wrap_method, is_innermost=True)
    wrap(dist.ProcessGroup, "_get_backend", _hiding_gloo)
    wrap(dist.ProcessGroup, "split_group", _splitting)
    wrap(dist.ProcessGroup, "_register_on_completion_hook", _refusing_hooks)
    wrap(dist.ProcessGroup, "abort", _aborting)


class _ProcessGroupNCCL:
    """The stand-in for `ProcessGroupNCCL` on a CPU build, where programs still make its options."""

    class Options(types.SimpleNamespace):
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            config = types.SimpleNamespace()
            super().__init__(is_high_priority_stream=is_high_priority_stream, config=config)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        errors.refuse("a ProcessGroupNCCL that is made by hand")


def _making_on_gloo(make: Function) -> Function:
    """Wraps torch's maker of groups, so that a group which asks for NCCL is made on gloo."""
    signature = inspect.signature(make)

    @functools.wraps(make)
    def make_on_gloo(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        asked = given["backend"]
        device = given.get("device_id")
        if not given["global_ranks_in_group"]:
            # A new default group is being made.
            Lately.gpu = None
            Lately.shards_on_gpus = False
        # With GPUs, a group that names no backend has NCCL alone.
        name = "nccl" if asked == "undefined" and gpus.visible() else str(asked).lower()
        bound = gpus.index_of(device) if gpus.is_named_by(device) else None
        if bound is not None:
            given["device_id"] = None
        if "nccl" not in name:
            return make(*call.args, **call.kwargs)
        given.update(backend=dist.Backend("gloo"), backend_options=None)
        group, store = make(*call.args, **call.kwargs)
        if isinstance(group, dist.ProcessGroup):
            c10d._world.pg_map[group] = (asked, store)
            c10d._world.pg_backend_config[group] = name if ":" in name else "cuda:nccl"
            groups[group] = NcclGroup(store, group.rank(), "cpu:" in name)
            if bound is not None:
                groups[group].use(bound)
                group.bound_device_id = torch.device("cuda", bound)
        return group, store

    return make_on_gloo


def _staging_on_the_gpu(find: Function) -> Function:
    """Wraps torch's choice of a device for object collectives, so that NCCL's groups get a GPU."""

    def find_device(group: dist.ProcessGroup | None = None) -> Any:
        known = groups.get(group or c10d._get_default_group())
        return "cuda" if known and not known.takes_the_cpu else find(group)

    return find_device


def _split_as_gloo(given: dict[str, Any]) -> None:
    """Drops NCCL's options from a `split_group`, or refuses if this torch cannot split on a CPU."""
    __tracebackhide__ = True
    if (given["parent_pg"] or dist.group.WORLD) in groups:
        if not machine.splits_on_a_cpu():
            errors.refuse("split_group before torch 2.16")
        given["pg_options"] = None


def _splitting(split: Function) -> Function:
    """Wraps `split_group`, so that the parts of a pretend NCCL group are pretend NCCL too."""

    def split_on_gloo(parent: dist.ProcessGroup, ranks: Sequence[int], **arguments: Any) -> Any:
        __tracebackhide__ = True
        group = split(parent, ranks, **arguments)
        if parent in groups and group is not None:
            takes_the_cpu = groups[parent].takes_the_cpu
            groups[group] = NcclGroup(group.get_group_store(), group.rank(), takes_the_cpu)
        return group

    return split_on_gloo


def _refusing_hooks(register: Function) -> Function:
    return lambda group, hook: (
        errors.refuse("NCCL's completion hooks") if group in groups else register(group, hook)
    )


def _aborting(abort: Function) -> Function:
    """Wraps `abort`, so that it frees the calls that are stuck, as NCCL's does."""

    def free_stuck_calls(group: dist.ProcessGroup) -> None:
        if known := groups.get(group):
            known.queue = queues.Queue()
            torch_api.close_gloos_connections(group)
        abort(group)

    return free_stuck_calls


def _hiding_gloo(method: Function) -> Function:
    """Wraps `_get_backend`, to refuse a program that asks for the NCCL backend inside a group."""

    def get_backend(group: dist.ProcessGroup, device: Any) -> Any:
        __tracebackhide__ = True
        if group in groups and gpus.is_named_by(device) and callers.sees_cuda():
            errors.refuse("the ProcessGroupNCCL inside a group")
        return method(group, device)

    return get_backend
