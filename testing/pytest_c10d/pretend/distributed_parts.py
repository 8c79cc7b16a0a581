"""Does for DDP, FSDP and meshes what they would do with a GPU, and hands them the CPU instead."""

import functools
import os
from typing import Any

import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel

from .._compat.patches import replace
from ..early.import_hooks import when_imported
from . import callers, gpus, nccl_calls, places
from .places import Lately
from .torch_parts import Function, with_arguments

_CPU_FOR_CUDA = "".join(["c", "pu"])
"""The device type of a mesh that was asked to be on GPUs.

The string equals "cpu", but is a separate object, so `is` tells it from any other "cpu".
"""


def install() -> None:
    """Patches DDP and meshes now, and FSDP and DTensor once they are imported."""
    replace(DistributedDataParallel, "__init__", with_arguments(_take_ddps_gpu))
    replace(DistributedDataParallel, "_pre_forward", _moving_inputs)
    replace(device_mesh.DeviceMesh, "__init__", with_arguments(_put_mesh_on_the_cpu))
    replace(device_mesh.DeviceMesh, "device_type", lambda _: property(_device_type))
    when_imported("torch.distributed.fsdp", _install_fsdp)
    # DTensor's check would warn of a mesh on the CPU. `generators` gives each shard its own random
    # numbers instead.
    when_imported(
        "torch.distributed.tensor._random",
        lambda module: replace(module, "is_rng_supported_mesh", _doing_nothing),
    )


def _take_ddps_gpu(given: dict[str, Any]) -> None:
    """Takes the GPU out of DDP's arguments, and notes it on the wrapper for moving inputs."""
    __tracebackhide__ = True
    ids = given["device_ids"]
    parameters = list(given["module"].parameters())
    # DDP makes its first collectives from C++, where they would not be checked.
    if given["device_mesh"] is None and dist.is_initialized():
        group = given["process_group"] or dist.group.WORLD
        nccl_calls.admit(group, "DistributedDataParallel", parameters[:1])
    # With a model on the host, or several ids, torch's own error is the right one.
    if ids and len(ids) == 1 and parameters and places.of(parameters[0]).is_gpu:
        # torch fills the instance's other attributes in later, and leaves this one.
        vars(given["self"])["_c10d_gpu"] = places.behind(ids[0]) or places.gpu(ids[0])
        given["device_ids"] = given["output_device"] = None


def _moving_inputs(pre_forward: Function) -> Function:
    """Wraps DDP's `_pre_forward`, so that it moves the inputs to the wrapper's pretend GPU."""

    @functools.wraps(pre_forward)
    def move_inputs(model: Any, *inputs: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        inputs, kwargs = pre_forward(model, *inputs, **kwargs)
        if place := vars(model).get("_c10d_gpu"):
            moved, moved_kwargs = _to_kwargs(inputs, kwargs, place.device, False)
            return (moved or [()])[0], (moved_kwargs or [{}])[0]
        return inputs, kwargs

    return move_inputs


def _put_mesh_on_the_cpu(given: dict[str, Any]) -> None:
    """Changes a mesh's device type from "cuda" to the CPU, and sets up what a CUDA mesh would."""
    __tracebackhide__ = True
    if given["device_type"] != "cuda":
        return
    given["device_type"] = _CPU_FOR_CUDA
    if not dist.is_initialized() and given["_init_backend"]:
        dist.init_process_group()
    if not gpus.is_initialized():
        # A real mesh picks a GPU in this way if the program has not picked one.
        local_rank = os.environ.get("LOCAL_RANK")
        gpus.select(int(local_rank) if local_rank else dist.get_rank() % len(gpus.visible()))
    Lately.shards_on_gpus = True


def _device_type(mesh: Any) -> str:
    is_cuda = mesh._device_type is _CPU_FOR_CUDA and callers.sees_cuda()
    return "cuda" if is_cuda else str(mesh._device_type)


def _install_fsdp(package: Any) -> None:
    def take_the_gpu(given: dict[str, Any]) -> None:
        __tracebackhide__ = True
        asked = given["device_id"]
        if asked is None or gpus.is_named_by(asked):
            held = (places.of(one) for one in given["module"].parameters() if asked is None)
            place = next((one for one in held if one.is_gpu), None) or places.gpu(asked)
            given["device_id"] = place.for_torch
            Lately.shards_on_gpus = True

    def on_gpus_by_default(make: Function) -> Function:
        return lambda: device_mesh.init_device_mesh("cuda", (dist.get_world_size(),))

    replace(package.FullyShardedDataParallel, "__init__", with_arguments(take_the_gpu))
    # This check of FSDP's refuses parameters on the CPU.
    replace(package._init_utils, "_check_module_states_for_sync_module_states", _doing_nothing)
    for module in (package._fully_shard._fully_shard, package._fully_shard._fsdp_init):
        if hasattr(module, "_init_default_mesh"):
            replace(module, "_init_default_mesh", on_gpus_by_default)


def _doing_nothing(function: Function) -> Function:
    return lambda *args, **kwargs: None
