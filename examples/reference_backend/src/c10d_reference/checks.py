"""Checks that refuse, before anything is sent, the arguments that one rank can see are wrong."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def only(items: Sequence[T]) -> T:
    """Returns the only item of a list.

    torch wraps most arguments in a list, from the days when a process had several GPUs.
    """
    if not isinstance(items, (list, tuple)) or len(items) != 1:
        raise ValueError("expected a list of exactly one item")
    return items[0]


def dense(*tensors: Tensor) -> None:
    """Checks that the tensors of one call are dense, have data, and are of one dtype."""
    if not tensors:
        raise ValueError("expected at least one tensor")
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_meta:
            raise ValueError(f"expected a dense tensor, got {tensor.layout} on {tensor.device}")
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(f"expected one dtype, got {tensors[0].dtype} and {tensor.dtype}")


def rank(value: int, size: int) -> int:
    """Returns `value`, after checking that it is a rank in a group of this size."""
    if not 0 <= value < size:
        raise ValueError(f"invalid rank {value} in a group of {size}")
    return value


def root(rank_given: int, tensor_index: int, size: int) -> int:
    """Returns the root's rank, after checking that rank and the index of the root's tensor."""
    if tensor_index != 0:
        raise ValueError(f"invalid root tensor {tensor_index}; there is only one")
    return rank(rank_given, size)


def one_per_rank(lists: Sequence[Sequence[Tensor]], size: int) -> Sequence[Tensor]:
    """Returns the only list in `lists`, after checking that it has one tensor for each rank."""
    tensors = only(lists)
    if len(tensors) != size:
        raise ValueError(f"expected a list of {size} tensors, one per rank, got {len(tensors)}")
    return tensors


def root_list(
    lists: Sequence[Sequence[Tensor]], like: Tensor, is_root: bool, size: int
) -> Sequence[Tensor]:
    """Returns the list of tensors of a gather or a scatter, which only the root may give."""
    if not is_root and any(lists):
        raise ValueError("only the root may give a list of tensors")
    tensors = one_per_rank(lists, size) if is_root else []
    dense(like, *tensors)
    for tensor in tensors:
        same_shape(tensor, like)
    return tensors


def same_shape(one: Tensor, other: Tensor) -> None:
    # A scalar may stand for a tensor of one element.
    if (one.shape or (1,)) != (other.shape or (1,)):
        raise ValueError(f"expected equal shapes, got {list(one.shape)} and {list(other.shape)}")


def wholes(whole: Sequence[Tensor], parts: Sequence[Tensor], size: int) -> None:
    """Checks that each tensor in `whole` has exactly the room for its part from every rank."""
    if not parts or len(whole) != len(parts):
        raise ValueError(f"expected lists of one length, got {len(whole)} and {len(parts)}")
    for big, small in zip(whole, parts, strict=True):
        dense(big, small)
        if big.numel() != size * small.numel():
            raise ValueError(f"expected {size} x {small.numel()} elements, got {big.numel()}")


def splits(tensor: Tensor, given: Sequence[int] | None, size: int) -> list[int]:
    """Returns how many rows of the tensor belong to each rank."""
    if tensor.dim() == 0:
        raise ValueError("a scalar has no rows to split")
    rows = len(tensor)
    sizes = list(given or [rows // size] * size)
    if len(sizes) != size or sum(sizes) != rows or min(sizes) < 0:
        raise ValueError(f"cannot split {rows} rows over {size} ranks as {given or 'equal parts'}")
    return sizes
