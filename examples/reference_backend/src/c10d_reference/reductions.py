"""Reduce ops, for every dtype on which they mean something."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

_STEPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_FOR_COMPLEX = {"SUM", "AVG", "PREMUL_SUM"}
_FOR_FLOATS = _FOR_COMPLEX | {"PRODUCT", "MIN", "MAX"}
_FOR_INTEGERS = _STEPS.keys() - {"AVG", "PREMUL_SUM"}
_SIGN_BIT = -(2**63)


class Op(NamedTuple):
    """A reduce op, by its name in `ReduceOp`."""

    name: str
    factor: float | Tensor | None = None
    """The factor by which PREMUL_SUM multiplies this rank's input."""


def parse(op: ReduceOp, tensors: Sequence[Tensor]) -> Op:
    """Reads torch's reduce op, and raises if the op means nothing for these tensors."""
    name = op.op.name  # type: ignore[attr-defined]
    for tensor in tensors:
        real = _FOR_FLOATS if tensor.is_floating_point() else _FOR_INTEGERS
        if name not in (_FOR_COMPLEX if tensor.is_complex() else real):
            raise ValueError(f"{name} is not supported for {tensor.dtype}")
    # The pickled state is the one place where every torch release shows the factor.
    state: Any = op.__getstate__()
    return Op(name, state[1] if name == "PREMUL_SUM" else None)


def contribution(tensor: Tensor, op: Op) -> Tensor:
    """Returns what this rank puts into the reduction: its tensor, scaled for PREMUL_SUM."""
    if op.factor is None:
        return tensor
    return (_widen(tensor) * op.factor).to(tensor.dtype).view_as(tensor)


def combine(parts: Sequence[Tensor], op: str) -> Tensor:
    """Reduces the parts in rank order and at full width, so that all ranks round once and alike."""
    dtype = parts[0].dtype
    # Flipping the top bit gives signed numbers the order of the unsigned ones.
    if dtype == torch.uint64 and op in ("MIN", "MAX"):
        return (combine([_widen(part) ^ _SIGN_BIT for part in parts], op) ^ _SIGN_BIT).to(dtype)
    total = functools.reduce(_STEPS[op], map(_widen, parts))
    return (total / len(parts) if op == "AVG" else total).to(dtype)


def _widen(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64)
