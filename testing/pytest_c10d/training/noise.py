"""Tells a wrong gradient from a rounded one, by the noise that the two runs show. Pure.

Two correct runs add their numbers in different orders, so their gradients differ. How much depends
on the model, so the noise is measured in each step. It has three sources:

1. Rounding moves every gradient a little, and so does the drift of the weights that it leads to.
   The bound for rounding is `Noise.rounding`, and the bound for both is `Noise.smooth`.
2. A value that lies next to a kink, such as a ReLU's at 0, may flip to the kink's other side. That
   changes one sample's part of the gradients below the kink by much, and leaves those above it
   alone. Many small flips add up to about the square root of the noise that caused them, which
   `Noise.rough` allows for. One large flip shows as a difference in one row of a tensor.
3. A gradient that should be 0 is all rounding, and has nothing in common with the reference's. So
   the difference of a small gradient is measured against a share of a typical gradient's size.

`Noise.judge` finds a step's gradients wrong in these cases, which it tries in order:

- One factor explains all the gradients, and is further from 1 than `smooth`.
- No large gradient is within `smooth`. Flips would have left some gradient alone, or with a kink
  after the last layer, most rows of that layer's gradient.
- Some gradient is beyond what flips explain, or is a clean multiple of the reference's. Noise
  points in no particular direction, so a multiple is wrong however small the gradient is. In a
  small gradient the factor must stay for three steps, to rule out chance.

A gradient that is neither close nor clearly wrong goes into `Noise.unsure`, and is listed as not
compared. For example, in the first step in float32, `smooth` is about 0.0001 and `rough` at most
about 0.002. One layer's gradient may then be off by 0.001, but not the gradients of all layers.
"""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from .differences import Kind
from .gaps import Gap, ratio

CLOSE = 0.1
"""The largest relative difference that can count as agreement, whatever the noise is."""
_SMALL = 0.1
"""The least size that a tensor counts as having, as a share of a typical tensor's size.

A small tensor gets rounding errors from its larger neighbours too.
"""
_HOPELESS = 0.5
"""The relative difference from which flips at kinks could explain any difference at all."""
_STEPS_FOR_A_SMALL_MULTIPLE = 3


class Unexplained(NamedTuple):
    """The gradients of one step whose differences noise cannot explain."""

    kind: Kind
    names: Sequence[str]
    tolerance: float
    factor: float | None = None


class Noise:
    """The noise of one comparison, measured from step to step.

    An `rtol` takes the place of the measured bounds.
    """

    def __init__(self, rtol: float | None) -> None:
        self._rtol = rtol
        self.largest_gradient = 0.0
        """The largest root mean square that the reference's gradients have had in any step."""
        self.rounding = 0.0
        """The last step's bound on the relative difference that rounding alone may make."""
        self.smooth = 0.0
        """The last step's bound for rounding and the drift of the weights."""
        self.rough = 0.0
        """The last step's bound for rounding, drift, and flips at kinks."""
        self.widest = 0.0
        """The largest relative difference of any gradient so far."""
        self.drift = 0.0
        """How far apart the weights were before the last step, as a share of their norm."""
        self._quietest = 0.0
        """The smallest relative difference among the last step's large gradients."""
        self.scales: dict[str, float] = {}
        """For each parameter, the norm that its gradient's last difference was measured against."""
        self.unsure: list[str] = []
        """The parameters whose last gradients were neither close nor clearly wrong."""
        self._has_agreed: dict[str, bool] = {}
        self._factors: dict[str, list[float]] = {}
        """Each gradient's factors in the last steps, while it was a multiple of the reference's."""

    def judge(
        self, weights: Mapping[str, Gap], gradients: Mapping[str, Gap], epsilon: float
    ) -> Unexplained | None:
        """Takes in one step, and returns the gradients that noise cannot explain, or None.

        `weights` are those before the step. `epsilon` is that of the coarsest dtype in which either
        run has computed.
        """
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
        is_all = large and set(large) <= set(beyond_smooth)
        if is_all and not self._may_be_flips_of_outputs(gradients[name] for name in large):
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

    def _may_be_flips_of_outputs(self, gradients: Iterable[Gap]) -> bool:
        """Tells whether most rows of the last layer's gradient agree.

        A kink after that layer, such as a final ReLU or an L1 loss, moves every gradient. But in
        the last layer it moves only the rows of the outputs that have flipped.
        """
        medians = [gap.error_of_the_median_row for gap in gradients]
        of_matrices = [median for median in medians if median is not None]
        return bool(of_matrices) and of_matrices[-1] <= self.smooth

    def _with_one_flip(self, errors_in_one_row: Iterable[float]) -> float:
        """Returns the bound for any gradient, allowing for a large flip that shows in one row."""
        if self._rtol is not None:
            return self._rtol
        flip = max((error for error in errors_in_one_row if error < _HOPELESS), default=0.0)
        return max(self.rough, 5 * flip) if self.rough < _HOPELESS else math.inf

    def _is_a_wrong_multiple(self, name: str, gap: Gap, bound: float) -> bool:
        """Tells whether a gradient is a multiple of the reference's, and not by chance.

        A factor that is further from 1 than `bound` is wrong at once. Any other factor must stay
        for several steps. A small gradient has an infinite bound.
        """
        if not (gap.is_a_multiple and abs(gap.factor - 1) > self._close):
            self._factors[name] = []
            return gap.is_a_multiple and abs(gap.factor - 1) > bound
        factors = self._factors[name] = [*self._factors.get(name, ()), gap.factor]
        last = factors[-_STEPS_FOR_A_SMALL_MULTIPLE:]
        stays = max(last) - min(last) < abs(gap.factor - 1) / 8
        return abs(gap.factor - 1) > bound or (len(last) == _STEPS_FOR_A_SMALL_MULTIPLE and stays)

    def _common_factor(self, gaps: Mapping[str, Gap], names: Iterable[str]) -> float | None:
        """Returns the one factor that explains nearly all of the named gaps, or None."""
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
    """Returns the relative difference that rounding alone may make, given a dtype's epsilon.

    Long sums and cancellation cost up to half the digits.
    """
    return math.sqrt(epsilon) / 3


def typical(gaps: Mapping[str, Gap]) -> float:
    """Returns the root mean square of all the elements of the reference's tensors."""
    elements = sum(gap.elements for gap in gaps.values())
    return math.hypot(*(gap.norm for gap in gaps.values())) / math.sqrt(elements or 1)


def scales_of(gaps: Mapping[str, Gap], least: float = 0.0) -> dict[str, float]:
    """Returns, for each tensor, the norm that its distance is measured against.

    That is the reference's norm, but no less than a share of what a typical tensor of that many
    elements has. A typical element counts as at least `least`.
    """
    floor = _SMALL * max(typical(gaps), least)
    return {name: max(gap.norm, floor * math.sqrt(gap.elements)) for name, gap in gaps.items()}
