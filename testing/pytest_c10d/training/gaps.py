"""Reduces two tensors to the few numbers that say how they differ."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

_ELEMENTS_AT_ONCE = 2**20
"""How many elements are converted to double precision at a time.

In double precision, comparing adds no rounding of its own.
"""
_AGREEING = 0.01
_FEWEST_FOR_A_FACTOR = 8
_FEWEST_FOR_A_MEDIAN = 3


class Spread(NamedTuple):
    """The largest distance between two replicas of a tensor, and the ranks that hold those two."""

    distance: float = 0.0
    holders: tuple[str, str] = ("", "")


class Gap(NamedTuple):
    """How one tensor of a run compares with the reference's. All lengths are Euclidean."""

    distance: float
    """The norm of the difference between the two tensors."""
    norm: float
    """The norm of the reference's tensor."""
    own_norm: float
    """The norm of the run's tensor."""
    factor: float
    """The factor that brings the reference's tensor nearest to the run's."""
    elements: int
    nonzero: int = 0
    """How many of the reference's elements are not zero."""
    is_in_one_row: bool = False
    """Whether the difference lies mostly in one row, so that the other rows agree far better."""
    error_of_the_median_row: float | None = None
    """The median of the rows' relative differences. It is None unless there are several rows."""
    spreads: tuple[Spread, Spread] = (Spread(), Spread())
    """How far apart the replicas are within the run, and within the reference."""

    @property
    def error(self) -> float:
        """Returns the distance as a share of the reference's norm."""
        return ratio(self.distance, self.norm)

    @property
    def residual(self) -> float:
        """Returns the part of the distance that `factor` leaves unexplained: the tensor's noise."""
        return math.sqrt(max(self.distance**2 - ((self.factor - 1) * self.norm) ** 2, 0))

    @property
    def is_a_multiple(self) -> bool:
        """Tells whether `factor` explains far more of the distance than it leaves unexplained."""
        explained = abs(self.factor - 1) * self.norm
        return self.nonzero >= _FEWEST_FOR_A_FACTOR and explained > 4 * self.residual


def between(ours: torch.Tensor, theirs: torch.Tensor) -> Gap:
    """Measures how the run's tensor differs from the reference's tensor of the same shape."""
    sums = torch.zeros(4, dtype=torch.float64, device="cpu")
    worst_row = (0.0, 0.0)
    nonzero = 0
    row_errors = []
    for own, other in _in_parts(ours, theirs):
        difference = own - other
        products = ((difference, difference), (other, other), (own, own), (difference, other))
        by_row = torch.stack([torch.linalg.vecdot(*two).real for two in products])
        sums += by_row.sum(1)
        nonzero += int(other.count_nonzero())
        worst_row = max(worst_row, tuple(by_row[:2, by_row[0].argmax()].tolist()))
        if theirs.dim() > 1:
            row_errors.append((by_row[0] / by_row[1])[by_row[1] > 0].sqrt().float())
    squared_distance, squared_norm, squared_own_norm, along = sums.tolist()
    of_the_rest = ratio(squared_distance - worst_row[0], squared_norm - worst_row[1])
    has_other_rows = squared_norm - worst_row[1] > squared_norm / 10
    return Gap(
        math.sqrt(squared_distance),
        math.sqrt(squared_norm),
        math.sqrt(squared_own_norm),
        1 + along / squared_norm if squared_norm else 1.0,
        ours.numel(),
        nonzero,
        has_other_rows and of_the_rest < ratio(squared_distance, squared_norm) / 4,
        _median(row_errors),
    )


def _median(parts: list[torch.Tensor]) -> float | None:
    """Returns the median of all the parts' elements, or None if there are too few."""
    if sum(map(len, parts)) < _FEWEST_FOR_A_MEDIAN:
        return None
    return float(torch.cat(parts).median())


def agreeing(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Returns a mask of the elements in which two tensors are nearly equal."""
    parts = [
        (own - other).abs() <= other.abs() * _AGREEING for own, other in _in_parts(ours, theirs)
    ]
    return torch.cat(parts).view(ours.shape) if parts else ours.bool()


def ratio(one: float, other: float) -> float:
    """Divides two numbers. 0 over 0 is 0, and any other number over 0 is infinite."""
    if other:
        return one / other
    return math.inf if one else 0.0


def _in_parts(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Yields the same few rows of each tensor at a time, in double precision.

    A row that is too long counts as several rows.
    """
    first = tensors[0]
    if not first.numel():
        return
    width = math.prod(first.shape[1:])
    width = math.gcd(width, _ELEMENTS_AT_ONCE) if width > _ELEMENTS_AT_ONCE else width
    dtype = torch.complex128 if any(one.is_complex() for one in tensors) else torch.float64
    rows = (one.reshape(-1, width).split(_ELEMENTS_AT_ONCE // width) for one in tensors)
    for some in zip(*rows, strict=True):
        yield [one.to(dtype) for one in some]
