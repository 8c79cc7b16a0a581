"""Reads the bytes of a tensor on this rank, and makes digests of bytes."""

import hashlib
from typing import Any

import torch

from ..._compat import training_api


def bytes_of(tensor: torch.Tensor) -> Any:
    """Returns the bytes of this rank's part of a tensor, as a numpy array that may share memory."""
    local = training_api.local_part(tensor).detach()
    local = local if local.layout == torch.strided else local.to_dense()
    if not (type(local) is torch.Tensor and local.is_cpu and local.is_contiguous()):
        local = torch.empty(local.shape, dtype=local.dtype, device="cpu").copy_(local)
    return local.resolve_conj().as_strided([local.numel()], [1]).view(torch.uint8).numpy()


def digest(data: Any) -> str:
    # SHA-1 is the quickest hash that Python has, and nobody chooses the data so as to collide.
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()
