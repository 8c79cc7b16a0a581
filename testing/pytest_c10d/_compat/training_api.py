"""Facts about torch's models, optimizers and DTensors that only private API gives.

This module imports none of their packages: a program that has not imported a package has no objects
from it. The tests in tests/framework/training check this module.
"""

import contextlib
import gc
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.utils._python_dispatch as modes

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")
_KINDS = {
    "module": ("torch.nn", "Module"),
    "ddp": ("torch.nn.parallel", "DistributedDataParallel"),
    "stage": ("torch.distributed.pipelining.stage", "_PipelineStageBase"),
    "fsdp": ("torch.distributed.fsdp._fully_shard._fsdp_param", "FSDPParam"),
    "fsdp1": ("torch.distributed.fsdp._flat_param", "FlatParamHandle"),
}


class FlatPart(NamedTuple):
    """The stretch of one parameter that a rank holds under FSDP1."""

    owners: tuple[tuple[torch.nn.Module, str], ...]
    """Each module that has the parameter, and the parameter's name in that module."""
    shape: tuple[int, ...]
    start: int
    """The index at which the stretch starts in the flattened parameter."""
    offset: int
    """The index at which the stretch starts in the tensor that the optimizer has."""
    length: int


def live_objects() -> dict[str, list[Any]]:
    """Returns all live modules, DDP wrappers, pipeline stages and FSDP parameters, by their kind.

    Objects that `gc.freeze` has frozen are not found.
    """
    classes = {
        kind: getattr(sys.modules[module], name)
        for kind, (module, name) in _KINDS.items()
        if module in sys.modules
    }
    everything = gc.get_objects()
    # Objects are matched by their types' bases, since isinstance would run the code of proxies.
    wanted = set(classes.values())
    types = {one for one in set(map(type, everything)) if wanted.intersection(one.__mro__)}
    found = [one for one in everything if type(one) in types]
    return {
        kind: [one for one in found if classes.get(kind) in type(one).__mro__] for kind in _KINDS
    }


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Returns a module's direct submodules by name. A module that is still being made has none."""
    return {name: one for name, one in vars(module).get("_modules", {}).items() if one is not None}


def own_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns a module's parameters by name, without those of its submodules."""
    named = vars(module).get("_parameters", {}).items()
    return {name: one for name, one in named if one is not None}


def saved_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns a module's own buffers that go into its state dict, by name."""
    left_out = vars(module).get("_non_persistent_buffers_set", ())
    named = vars(module).get("_buffers", {}).items()
    return {name: one for name, one in named if one is not None and name not in left_out}


def is_held(tensor: Any) -> bool:
    """Tells whether this rank has the tensor's data.

    A rank outside a DTensor's mesh has none of that DTensor, and a pipeline stage has none of
    another stage's parameters.
    """
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    if is_dtensor(tensor):
        return tensor.device_mesh.get_coordinate() is not None
    # FSDP frees the memory under a tensor, and keeps its shape.
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and has_own_memory(tensor)
    return not (is_plain and tensor.numel() and not tensor.untyped_storage().nbytes())


def has_own_memory(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor has ordinary storage, unlike a nested tensor or one inside `vmap`."""
    return torch._C._has_storage(tensor) and not (tensor.is_nested or tensor.is_meta)


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the module inside DDP, `torch.compile`, a checkpoint wrapper, Fabric or the like."""
    inner = children(module)
    is_only_a_shell = list(inner) == ["module"] and not own_parameters(module)
    name = "module" if is_only_a_shell else next((one for one in _WRAPPED if one in inner), None)
    return unwrapped(inner[name]) if name else module


def sharded_by_unsharded(fsdp_parameters: Iterable[Any]) -> dict[int, Any]:
    """Returns each sharded parameter of FSDP2, by the id of its unsharded counterpart.

    A module that FSDP has left unsharded holds the unsharded parameter, while its optimizer holds
    the sharded one.
    """
    gathered = (one for one in fsdp_parameters if hasattr(one, "_unsharded_param"))
    return {id(one._unsharded_param): one.sharded_param for one in gathered}


def data_dims_of(fsdp_parameters: Iterable[Any]) -> dict[int, int]:
    """Returns the number of FSDP2's own mesh dimensions, by the id of each sharded parameter."""
    return {id(one.sharded_param): one.mesh_info.mesh.ndim for one in fsdp_parameters}


def flat_parts(handles: Iterable[Any]) -> dict[int, list[FlatPart]]:
    """Returns the parts of parameters that each of FSDP1's tensors holds, by the tensor's id."""
    parts: dict[int, list[FlatPart]] = {}
    for flat in (handle.flat_param for handle in handles):
        for at, (info, shard) in enumerate(
            zip(flat._param_infos, flat._shard_param_infos, strict=True)
        ):
            ties = [
                (tie.module, tie.param_name)
                for tie in flat._shared_param_infos
                if (tie.prim_module, tie.prim_param_name) == (info.module, info.param_name)
            ]
            part = FlatPart(
                ((info.module, info.param_name), *ties),
                tuple(flat._shapes[at]),
                start=shard.intra_param_start_idx or 0,
                offset=0 if flat._params else shard.offset_in_shard or 0,
                length=shard.numel_in_shard or 0,
            )
            parts.setdefault(id(flat._params[at] if flat._params else flat), []).append(part)
    return parts


def kept_equal_by(ddp: Any) -> tuple[list[Any], tuple[int, ...]]:
    """Returns the parameters that a DDP wrapper promises to keep equal, and on which ranks."""
    hooks = (getattr(hook, "__module__", "") for hook, _ in getattr(ddp, "_comm_hooks", ()))
    ranks = torch.distributed.distributed_c10d._world.pg_group_ranks.get(
        getattr(ddp, "process_group", None)  # type: ignore[arg-type]
    )
    if not ranks or any("post_localSGD" in str(name) for name in hooks):
        return [], ()
    return list(getattr(ddp, "_module_parameters", ())), tuple(sorted(ranks))


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Any:
    """Returns this rank's part of a DTensor, or any other tensor as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def leave_a_compiled_graph() -> None:
    """Has dynamo run the caller uncompiled.

    Dynamo would find that necessary by itself, but would give a warning.
    """
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break()


def is_only_making_state(frame: FrameType | None) -> bool:
    """Tells whether an optimizer's step, called from `frame`, only creates the optimizer's state.

    `get_state_dict` and `set_state_dict` take such a step, with a learning rate of 0.
    """
    return _is_inside("_init_optim_state", frame)


def is_only_inferring_shapes(frame: FrameType | None) -> bool:
    """Tells whether a pipeline stage is calling its module only to learn the output's shape."""
    return _is_inside("_forward_metadata_inference", frame)


def _is_inside(function: str, frame: FrameType | None) -> bool:
    """Tells whether the frame, or one of its callers, runs a function with this name."""
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


def dtypes_in_graph(outputs: Iterable[Any]) -> set[torch.dtype]:
    """Returns the dtypes of all gradients that a backward pass from these tensors will compute."""
    pending = [getattr(one, "grad_fn", None) or getattr(one, "node", None) for one in outputs]
    seen = set()
    dtypes = set[torch.dtype]()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            dtypes.update(one.dtype for one in node._input_metadata if hasattr(one, "dtype"))
            pending += (earlier for earlier, _ in node.next_functions)
    return dtypes


def uses_tf32(parameter: torch.Tensor, name: str) -> bool:
    """Tells whether the layer that has this parameter may compute in TF32.

    cuDNN's convolutions and recurrent layers do so by default.
    """
    if not (parameter.is_cuda and parameter.dtype == torch.float32):
        return False
    cudnn: Any = torch.backends.cudnn
    operator = cudnn.conv if parameter.dim() > 2 else torch.backends.cuda.matmul
    if "weight_hh_l" in name:
        operator = cudnn.rnn
    return bool(operator.fp32_precision == "tf32")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides the block's reads of tensors from autograd, modes and `torch.func`'s transforms.

    Those reads are not the program's.
    """
    with (
        torch.no_grad(),
        torch._C.DisableTorchFunction(),
        modes._disable_current_modes(),
        torch._C._DisableFuncTorch(),
    ):
        yield
