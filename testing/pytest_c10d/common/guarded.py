"""Tensors that are surrounded by guard elements, which reveal any write outside the tensor."""

from collections.abc import Sequence
from typing import Literal

import torch

from .compare import as_bytes, assert_values
from .seeded import Wanted

Layout = Literal["aligned", "unaligned", "whole", "gaps", "transposed", "channels_last"]
"""The way in which a tensor lies in its storage.

The first three layouts are contiguous, and "whole" has no guards.
"""

_GUARD = 64
_RECYCLED = 0x3C


def poison(wanted: torch.Tensor) -> torch.Tensor:
    """Returns a tensor that differs from `wanted` in every bit."""
    if wanted.dtype == torch.bool:
        return ~wanted
    return (~as_bytes(wanted)).view(wanted.dtype).view(wanted.shape)


class Guarded:
    """A buffer whose `tensor` holds `values`, with guard elements before, after and in its gaps.

    `salt` picks the guards' value. Give each buffer a different salt, or a copy from one buffer's
    guards to another's would go unseen. With `is_a_batch`, each entry of dimension 0 has the
    layout.
    """

    def __init__(
        self,
        values: torch.Tensor,
        device: torch.device,
        layout: Layout = "aligned",
        salt: int = 0,
        is_a_batch: bool = False,
    ) -> None:
        self._dtype = values.dtype
        self._shape = values.shape
        self._strides = _strides(values.shape, layout, first=int(is_a_batch))
        self._offset = {"whole": 0, "unaligned": _GUARD + 1}.get(layout, _GUARD)
        self._has_gaps = layout == "gaps"
        length = values.numel() * (2 if self._has_gaps else 1) + 2 * self._offset
        self._guard = 0x41 + salt % 53
        image = torch.full((length * values.element_size(),), self._guard, dtype=torch.uint8)
        self._inside(image).copy_(values)
        self._memory = image.to(device)
        self._taken: torch.Tensor | None = None
        self.tensor = self._inside(self._memory)

    def move_into(self, other: "Guarded") -> None:
        """Moves this buffer's contents into another buffer's memory, which is resized to fit.

        If the dtypes are the same, the other buffer's tensor object is reused too.
        """
        self._memory = other._memory.resize_(len(self._memory)).copy_(self._memory)
        self.tensor = self._inside(self._memory)
        if other._dtype == self._dtype:
            storage = self._memory.untyped_storage()
            self.tensor = other.tensor.set_(storage, self._offset, self._shape, self._strides)

    @property
    def nbytes(self) -> int:
        return len(self._memory)

    def take(self) -> None:
        """Saves the memory's contents for `check`, then overwrites the memory as a caller may."""
        self._taken = self._memory.to("cpu", copy=True)
        self._memory.fill_(_RECYCLED)

    def values(self) -> torch.Tensor:
        """Returns the values that the tensor held at `take`, or else those that it holds now."""
        return self._inside(self._image())

    def check(self, wanted: Wanted | None, operation: str, rank: int) -> None:
        """Asserts that the tensor holds `wanted`, if given, and that its guards are unchanged."""
        __tracebackhide__ = True
        if wanted is not None:
            error = 0.0 if wanted.error is None else wanted.error
            assert_values(self.values(), wanted.values, operation, rank=rank, atol=error)
        if self.tensor.shape != self._shape:
            raise AssertionError(
                f"{operation} on rank {rank}: the tensor's shape changed from "
                f"{tuple(self._shape)} to {tuple(self.tensor.shape)}"
            )
        place = self._first_changed_guard()
        if place is not None:
            raise AssertionError(
                f"{operation} on rank {rank}: wrote outside the tensor of shape "
                f"{tuple(self._shape)} and strides {self._strides}, "
                f"{place} elements from its start"
            )

    def check_left_alone(self, operation: str, rank: int) -> None:
        """Asserts that nothing has written to the memory since `take`."""
        __tracebackhide__ = True
        if (self._memory.cpu().numpy() != _RECYCLED).any():
            raise AssertionError(f"{operation} on rank {rank}: written to after the call was over")

    def _first_changed_guard(self) -> int | None:
        """Returns how many elements from the tensor's start the first changed guard is, or None."""
        width = self._dtype.itemsize
        changed = self._image().numpy() != self._guard
        start = self._offset * width
        inside = changed[start : len(changed) - start]
        if self._has_gaps:
            inside = inside.reshape(-1, 2, width)[:, 0]
        inside[...] = False
        return int(changed.argmax()) // width - self._offset if changed.any() else None

    def _image(self) -> torch.Tensor:
        return self._memory.cpu() if self._taken is None else self._taken

    def _inside(self, memory: torch.Tensor) -> torch.Tensor:
        return memory.view(self._dtype).as_strided(self._shape, self._strides, self._offset)


def _strides(shape: Sequence[int], layout: Layout, first: int) -> tuple[int, ...]:
    fastest_first = list(reversed(range(first, len(shape))))
    if layout == "transposed":
        fastest_first.reverse()
    elif layout == "channels_last":
        fastest_first = [first + dimension for dimension in (1, 3, 2, 0)]
    strides = [0] * len(shape)
    step = 2 if layout == "gaps" else 1
    for dimension in (*fastest_first, *range(first)):
        strides[dimension] = step
        step *= max(shape[dimension], 1)
    return tuple(strides)
