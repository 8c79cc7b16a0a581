"""Describes the memory of calls that are in flight, and tells whether an access touches it."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..._compat import dispatcher
from ...protocol.trace import Communicator, TracedCall


class Region:
    """The bytes of one tensor. A region holds its tensor, so no other tensor gets the address."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        width = tensor.element_size()
        self._shape = (*tensor.shape, width)
        self._strides = (*(stride * width for stride in tensor.stride()), 1)
        self.start = tensor.data_ptr()
        last = sum((n - 1) * step for n, step in zip(self._shape, self._strides, strict=True))
        self.end = self.start + last + 1

    @property
    def __array_interface__(self) -> dict[str, Any]:
        layout = {"shape": self._shape, "strides": self._strides, "typestr": "|u1"}
        return {"version": 3, "data": (self.start, True), **layout}

    def overlaps(self, other: "Region") -> bool:
        """Tells whether two regions share a byte, taking their strides into account."""
        if self.end <= other.start or other.end <= self.start:
            return False
        return bool(np.shares_memory(np.asarray(self), np.asarray(other)))

    def is_within(self, other: "Region") -> bool:
        """Tells whether this region lies between the first and the last byte of `other`."""
        return other.start <= self.start and self.end <= other.end


def regions(tensors: list[torch.Tensor]) -> list[Region]:
    """Returns the region of each plain tensor in `tensors` that has memory of its own."""
    found = []
    for tensor in (inner for outer in tensors for inner in dispatcher.plain_tensors(outer)):
        # Sparse and nested tensors, and functorch's wrappers, have no single address.
        with contextlib.suppress(RuntimeError):
            if tensor.numel() and tensor.data_ptr():
                found.append(Region(tensor))
    return found


@dataclass(eq=False)
class Flight:
    """A call that is in flight: the backend has it, and nothing has completed it yet."""

    call: TracedCall
    communicator: Communicator
    outputs: list[Region]
    inputs: list[Region]
    has_future: bool = False
    is_done_if_eager: bool = False
    """Whether a later call of the same group is complete, though on another lazy communicator.

    An eager group has only one communicator, so there this call would be complete too.
    """

    def is_disturbed_by(self, access: Region, *, writes: bool, partly: bool = False) -> bool:
        """Tells whether a read or write of the region `access` races with this call.

        An access that uses its tensor only `partly` counts only if the whole tensor is in flight.
        """
        if not writes and any(access.is_within(own) for own in self.inputs):
            return False
        return any(
            access.overlaps(own) and (not partly or access.is_within(own))
            for own in (self.outputs + self.inputs if writes else self.outputs)
        )
