"""The names of torch that differ between the supported releases, under their newest spelling."""

import inspect
from typing import Any

import torch.distributed as dist

_FORMER_NAMES = {
    "all_gather_single": ("all_gather_into_tensor", "all_gather_tensor"),
    "all_gather_single_autograd": ("all_gather_tensor_autograd",),
    "all_gather_single_coalesced": ("all_gather_into_tensor_coalesced",),
    "reduce_scatter_single_coalesced": ("reduce_scatter_tensor_coalesced",),
    "reduce_scatter_single": ("reduce_scatter_tensor",),
    "reduce_scatter_single_autograd": ("reduce_scatter_tensor_autograd",),
}


def function(name: str, module: object = dist) -> Any:
    """Returns a function of `torch.distributed` or `module`, whatever this torch calls it.

    Look the function up at each use, since a backend's setup hook may replace torch's functions.
    """
    spellings = (name, *_FORMER_NAMES.get(name, ()))
    return getattr(module, next((one for one in spellings if hasattr(module, one)), name))


def ddp_buffer_sync(enabled: bool) -> dict[str, Any]:
    """Returns the keyword argument that tells DDP whether each forward pass syncs the buffers."""
    from torch.nn.parallel import DistributedDataParallel

    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": enabled}


def can_keep_rank_order() -> bool:
    """Tells whether `new_group` takes `sort_ranks`."""
    return "sort_ranks" in inspect.signature(dist.new_group).parameters


def premul_sum(factor: object) -> Any:
    """Returns the reduce op that multiplies each input by `factor` before adding."""
    make: Any = dist.ReduceOp.PREMUL_SUM
    return make(factor) if callable(make) else vars(dist)["_make_nccl_premul_sum"](factor)
