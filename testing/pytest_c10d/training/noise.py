"""Tells a wrong gradient from a rounded one, by the noise that the two runs show. Pure.

Two correct runs differ in three ways, and each can be measured:

1. Rounding, and the drift of the weights that it leads to, move every gradient a little.
2. A value that lies next to a kink, such as a ReLU's, may fall on its other side. That changes one
   sample's part of the gradients below the kink by much, and leaves those above it alone. Many
   small flips add up to the root of the noise before them. One large flip shows in one row.
3. A gradient that should be 0 is all rounding, and has nothing in common with its twin.

So the gradient that agrees best must be within the first, and no other far beyond the second.
Noise points in no particular direction. So a gradient that is a clean multiple of its twin is
wrong however small it is. What is neither close nor clearly wrong is unsure, and gets listed.
"""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from .differences import Kind
from .gaps import Gap, ratio

CLOSE = 0.1
"""A larger difference is never called agreement, whatever the noise."""
_SMALL = 0.1
"""Rounding comes from a tensor's neighbours too, so each counts as this share of a typical one."""
_HOPELESS = 0.5
"""Where kinks may make so large a difference, they may make any."""
_STEPS_FOR_A_SMALL_MULTIPLE = 3


class Unexplained(NamedTuple):
    """The gradients that noise cannot explain."""

    kind: Kind
    names: Sequence[str]
    tolerance: float
    factor: float | None = None


class Noise:
    """Follows one comparison from step to step. `rtol` takes the place of what it measures."""

    def __init__(self, rtol: float | None) -> None:
        self._rtol = rtol
        self.largest_gradient = 0.0
        self.rounding = self.smooth = self.rough = 0.0
        """The last step's bounds: for rounding, for that with drift, and for those with kinks."""
        self.widest = 0.0
        """The largest difference of a gradient so far."""
        self.drift = 0.0
        """How far apart the weights were before the last step, as a share of their norm."""
        self._quietest = 0.0
        self.scales: dict[str, float] = {}
        self.unsure: list[str] = []
        self._has_agreed: dict[str, bool] = {}
        self._factors: dict[str, list[float]] = {}
        """Of each gradient's last steps, for as long as it has been a multiple of its twin."""

    def judge(
        self, weights: Mapping[str, Gap], gradients: Mapping[str, Gap], epsilon: float
    ) -> Unexplained | None:
        """`epsilon` is that of the coarsest dtype which the runs have computed in."""
        self.largest_gradient = max(self.largest_gradient, typical(gradients))
        # Near a minimum gradients vanish, and their rounding does not.
        self.scales = scales = scales_of(gradients, least=self.largest_gradient / 100)
        errors = {name: ratio(gap.distance, scales[name]) for name, gap in gradients.items()}
        large = [name for name, gap in gradients.items() if gap.norm >= scales[name] > 0]
        self._set_bounds(weights, errors.values(), epsilon)
        beyond_smooth = [name for name, error in errors.items() if error > self.smooth]
        factor = self._common_factor(gradients, gradients)
        if factor is not None and abs(factor - 1) > self.smooth and beyond_smooth:
            return Unexplained("factor", beyond_smooth, self.smooth, factor)
        if large and set(large) <= set(beyond_smooth):
            has_own = all(self._common_factor(gradients, [name]) for name in beyond_smooth)
            return Unexplained(
                "own factors" if has_own else "all gradients", beyond_smooth, self.smooth
            )
        bound = self.smooth + 10 * math.sqrt(self.drift)
        multiples = [
            name
            for name, gap in gradients.items()
            if self._is_a_wrong_multiple(name, gap, bound if name in large else math.inf)
        ]
        limit = self._with_one_flip(
            errors[name] for name in errors if gradients[name].is_in_one_row
        )
        if names := [name for name in errors if errors[name] > limit or name in multiples]:
            tolerance = self.smooth if multiples else limit
            return Unexplained(
                "some gradients", names, tolerance, self._common_factor(gradients, names)
            )
        self.widest = max(self.widest, *errors.values(), 0.0)
        self._quietest = min((errors[name] for name in large), default=0.0)
        self.unsure = [
            name
            for name, gap in gradients.items()
            if gap.error > self._close or errors[name] > self.rough
        ]
        for name in gradients:
            self._has_agreed[name] = (
                self._has_agreed.get(name, False) or name in large or name not in self.unsure
            )
        return None

    @property
    def _close(self) -> float:
        return max(CLOSE, self._rtol or 0)

    def _set_bounds(
        self, weights: Mapping[str, Gap], errors: Collection[float], epsilon: float
    ) -> None:
        if self._rtol is not None:
            self.rounding = self.smooth = self.rough = self._rtol
            return
        # Adam moves a weight whose gradient is all noise, but the loss does not depend on it.
        counted = [gap for name, gap in weights.items() if self._has_agreed.get(name, True)]
        distance = math.hypot(*(gap.distance for gap in counted))
        self.drift = min(ratio(distance, math.hypot(*(gap.norm for gap in counted))), 1.0)
        self.rounding = rounding_of(epsilon)
        self.smooth = self.rounding + max(10 * self.drift, 3 * self._quietest)
        usual = min(statistics.median(errors or [0.0]), epsilon)
        self.rough = self.smooth + max(5 * math.sqrt(usual), 10 * math.sqrt(self.drift))

    def _with_one_flip(self, errors_in_one_row: Iterable[float]) -> float:
        """Gives the bound for any gradient, if a large flip shows in one of these."""
        if self._rtol is not None:
            return self._rtol
        flip = max((error for error in errors_in_one_row if error < _HOPELESS), default=0.0)
        return max(self.rough, 5 * flip) if self.rough < _HOPELESS else math.inf

    def _is_a_wrong_multiple(self, name: str, gap: Gap, bound: float) -> bool:
        """Within the bound, or in a small tensor, chance is ruled out by a factor that stays."""
        if not (gap.is_a_multiple and abs(gap.factor - 1) > self._close):
            self._factors[name] = []
            return gap.is_a_multiple and abs(gap.factor - 1) > bound
        factors = self._factors[name] = [*self._factors.get(name, ()), gap.factor]
        last = factors[-_STEPS_FOR_A_SMALL_MULTIPLE:]
        stays = max(last) - min(last) < abs(gap.factor - 1) / 8
        return abs(gap.factor - 1) > bound or (len(last) == _STEPS_FOR_A_SMALL_MULTIPLE and stays)

    def _common_factor(self, gaps: Mapping[str, Gap], names: Iterable[str]) -> float | None:
        """Gives the one factor that explains nearly all of these gaps."""
        some = [(gaps[name], self.scales[name]) for name in names]
        if not (weight := sum(gap.norm**2 for gap, _ in some)):
            return None
        factor = sum(gap.factor * gap.norm**2 for gap, _ in some) / weight
        limit = min(self.rough * abs(factor) + 1e-6, abs(factor - 1) / 4)
        is_explained = all(
            math.hypot(gap.residual, (gap.factor - factor) * gap.norm) <= limit * scale
            for gap, scale in some
        )
        return factor if is_explained else None


def rounding_of(epsilon: float) -> float:
    """Gives what rounding alone may do: long sums and cancellation cost up to half the digits."""
    return math.sqrt(epsilon) / 3


def typical(gaps: Mapping[str, Gap]) -> float:
    """Gives the root mean square of all the reference's elements."""
    elements = sum(gap.elements for gap in gaps.values())
    return math.hypot(*(gap.norm for gap in gaps.values())) / math.sqrt(elements or 1)


def scales_of(gaps: Mapping[str, Gap], least: float = 0.0) -> dict[str, float]:
    """Gives what each distance is measured against."""
    floor = _SMALL * max(typical(gaps), least)
    return {name: max(gap.norm, floor * math.sqrt(gap.elements)) for name, gap in gaps.items()}
