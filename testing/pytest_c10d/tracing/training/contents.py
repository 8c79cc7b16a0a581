"""A tensor's bytes on this rank, and their digest."""

import hashlib
from typing import Any

import torch

from ..._compat import training_api


def bytes_of(tensor: torch.Tensor) -> Any:
    """As a numpy array, which may share the tensor's memory."""
    local = training_api.local_part(tensor).detach()
    local = local if local.layout == torch.strided else local.to_dense()
    if not (type(local) is torch.Tensor and local.is_cpu and local.is_contiguous()):
        local = torch.empty(local.shape, dtype=local.dtype, device="cpu").copy_(local)
    return local.resolve_conj().as_strided([local.numel()], [1]).view(torch.uint8).numpy()


def digest(data: Any) -> str:
    # The quickest that Python has, and nobody chooses the data to collide.
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()
