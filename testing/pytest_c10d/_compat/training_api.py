"""What torch's models, optimizers and DTensors tell only privately.

It imports none of their packages, since a program that has not done so has no such object.
tests/framework/training checks it.
"""

import contextlib
import gc
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils._python_dispatch as modes

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")
_KINDS = {
    "module": ("torch.nn", "Module"),
    "ddp": ("torch.nn.parallel", "DistributedDataParallel"),
    "stage": ("torch.distributed.pipelining.stage", "_PipelineStageBase"),
    "fsdp": ("torch.distributed.fsdp._fully_shard._fsdp_param", "FSDPParam"),
}


def live_objects() -> dict[str, list[Any]]:
    """All modules, DDP wrappers, pipeline stages and FSDP parameters that are not frozen."""
    classes = {
        kind: getattr(sys.modules[module], name)
        for kind, (module, name) in _KINDS.items()
        if module in sys.modules
    }
    everything = gc.get_objects()
    # By the bases, since isinstance runs the code of proxies.
    wanted = set(classes.values())
    types = {one for one in set(map(type, everything)) if wanted.intersection(one.__mro__)}
    found = [one for one in everything if type(one) in types]
    return {
        kind: [one for one in found if classes.get(kind) in type(one).__mro__] for kind in _KINDS
    }


def children(module: Any) -> dict[str, Any]:
    """A module that is still being made has none."""
    return {name: one for name, one in vars(module).get("_modules", {}).items() if one is not None}


def own_parameters(module: Any) -> dict[str, Any]:
    named = vars(module).get("_parameters", {}).items()
    return {name: one for name, one in named if one is not None}


def unwrapped(module: Any) -> Any:
    """What is inside DDP, `torch.compile`, a checkpoint wrapper, Fabric and their like."""
    inner = children(module)
    is_only_a_shell = list(inner) == ["module"] and not own_parameters(module)
    name = "module" if is_only_a_shell else next((one for one in _WRAPPED if one in inner), None)
    return unwrapped(inner[name]) if name else module


def sharded_by_unsharded(fsdp_parameters: Iterable[Any]) -> dict[int, Any]:
    """A module that FSDP has left unsharded does not hold what its optimizer does."""
    gathered = (one for one in fsdp_parameters if hasattr(one, "_unsharded_param"))
    return {id(one._unsharded_param): one.sharded_param for one in gathered}


def kept_equal_by(ddp: Any) -> tuple[list[Any], tuple[int, ...]]:
    """The parameters that it promises to keep equal, and on which ranks."""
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
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def is_only_making_state(frame: FrameType | None) -> bool:
    """`get_state_dict` and `set_state_dict` take a step with a rate of 0, to create the state."""
    while frame and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None


def dtypes_in_graph(outputs: Iterable[Any]) -> set[torch.dtype]:
    """Of every gradient that a backward pass from these tensors will compute."""
    pending = [getattr(one, "grad_fn", None) or getattr(one, "node", None) for one in outputs]
    seen, dtypes = set(), set[torch.dtype]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            dtypes.update(one.dtype for one in node._input_metadata if hasattr(one, "dtype"))
            pending += (earlier for earlier, _ in node.next_functions)
    return dtypes


def uses_tf32(parameter: torch.Tensor) -> bool:
    """Convolutions do by default, and only they have weights of over two dimensions."""
    if not (parameter.is_cuda and parameter.dtype == torch.float32):
        return False
    cudnn: Any = torch.backends.cudnn
    operator = cudnn.conv if parameter.dim() > 2 else torch.backends.cuda.matmul
    return bool(operator.fp32_precision == "tf32")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Our own reads of tensors are none of the program's, for autograd or for a mode."""
    with torch.no_grad(), torch._C.DisableTorchFunction(), modes._disable_current_modes():
        yield
