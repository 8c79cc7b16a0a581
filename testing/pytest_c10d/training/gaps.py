"""Reduces two tensors to the few numbers that say how they differ."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

_ELEMENTS_AT_ONCE = 2**20
"""They are worked on in double precision, so that comparing adds no rounding of its own."""
_AGREEING = 0.01
_FEWEST_FOR_A_FACTOR = 8


class Spread(NamedTuple):
    """The largest distance between two replicas, and who has them."""

    distance: float = 0.0
    holders: tuple[str, str] = ("", "")


class Gap(NamedTuple):
    """How one tensor of a run compares with the reference's. All lengths are Euclidean."""

    distance: float
    norm: float
    """The reference's."""
    own_norm: float
    factor: float
    """The multiple of the reference's tensor that is nearest."""
    elements: int
    nonzero: int = 0
    """How many of the reference's elements are."""
    is_in_one_row: bool = False
    """The other rows agree far better."""
    spreads: tuple[Spread, Spread] = (Spread(), Spread())

    @property
    def error(self) -> float:
        return ratio(self.distance, self.norm)

    @property
    def residual(self) -> float:
        """Gives what the factor leaves unexplained. It is the noise that this tensor has."""
        return math.sqrt(max(self.distance**2 - ((self.factor - 1) * self.norm) ** 2, 0))

    @property
    def is_a_multiple(self) -> bool:
        """Tells whether the factor stands far out of that noise."""
        explained = abs(self.factor - 1) * self.norm
        return self.nonzero >= _FEWEST_FOR_A_FACTOR and explained > 4 * self.residual


def between(ours: torch.Tensor, theirs: torch.Tensor) -> Gap:
    sums = torch.zeros(4, dtype=torch.float64, device="cpu")
    worst_row = (0.0, 0.0)
    nonzero = 0
    for own, other in _in_parts(ours, theirs):
        difference = own - other
        products = ((difference, difference), (other, other), (own, own), (difference, other))
        by_row = torch.stack([torch.linalg.vecdot(*two).real for two in products])
        sums += by_row.sum(1)
        nonzero += int(other.count_nonzero())
        worst_row = max(worst_row, tuple(by_row[:2, by_row[0].argmax()].tolist()))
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
    )


def agreeing(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Gives a mask of the elements that are nearly equal."""
    parts = [
        (own - other).abs() <= other.abs() * _AGREEING for own, other in _in_parts(ours, theirs)
    ]
    return torch.cat(parts).view(ours.shape) if parts else ours.bool()


def ratio(one: float, other: float) -> float:
    return one / other if other else math.inf if one else 0.0


def _in_parts(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Yields some rows of each at a time. A row that is too long counts as several."""
    first = tensors[0]
    if not first.numel():
        return
    width = math.prod(first.shape[1:])
    width = math.gcd(width, _ELEMENTS_AT_ONCE) if width > _ELEMENTS_AT_ONCE else width
    dtype = torch.complex128 if any(one.is_complex() for one in tensors) else torch.float64
    rows = (one.reshape(-1, width).split(_ELEMENTS_AT_ONCE // width) for one in tensors)
    for some in zip(*rows, strict=True):
        yield [one.to(dtype) for one in some]
