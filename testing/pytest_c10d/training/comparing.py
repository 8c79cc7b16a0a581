"""Finds the first step at which a run differs from its reference, and the kind of difference."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from . import pairing
from .differences import Difference, Differs, Kind, Row
from .measuring import SIDES, Gap, Gaps, measure
from .pairing import Pair
from .steps import Step

_TOLERANCES = {
    **dict.fromkeys(("float64", "complex128"), 1e-9),
    **dict.fromkeys(("float32", "complex64"), 1e-4),
    **dict.fromkeys(("float16", "tf32"), 1e-2),
    "bfloat16": 5e-2,
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), 0.3),
}
_LOOSEST = 0.3
_OF_AN_UPDATE = 0.05
"""Some optimizers, such as Muon, compute in bfloat16 whatever the gradients are."""
_NOISE_FLOOR = 0.1
"""A gradient that should be 0 is all rounding, so each counts as this share of a typical one."""


def first_difference(
    run: Sequence[Step], reference: Sequence[Step], rtol: float | None, ignore: Sequence[str]
) -> Difference | None:
    for side, steps in zip(SIDES, (run, reference), strict=True):
        if not steps:
            return Difference("no steps", side)
    comparison = _Comparison(rtol)
    for number, (ours, theirs) in enumerate(zip(run, reference, strict=False), 1):
        try:
            comparison.step(ours, theirs, pairing.pair(ours.parameters, theirs.parameters, ignore))
        except Differs as differs:
            found = differs.difference._replace(drift=comparison.drift)
            return found._replace(step=number, line=found.line or ours.parameters[0].line)
    if len(run) != len(reference):
        return Difference("step counts")
    return None if comparison.largest_gradient else Difference("no gradients")


class _Comparison:
    """What it remembers is how far rounding has taken the runs apart."""

    _pairs: dict[str, Pair]

    def __init__(self, rtol: float | None) -> None:
        self._rtol = rtol
        self._precisions: set[str] = set()
        self._distances: dict[str, float] = {}
        """Between the weights, after the last step of each."""
        self._widest = 0.0
        self._is_first = True
        self.largest_gradient = self.drift = 0.0

    def step(self, ours: Step, theirs: Step, pairs: Sequence[Pair]) -> None:
        for side, step in zip(SIDES, (ours, theirs), strict=True):
            if step.idle:
                raise Differs("idle ranks", f"in {side}, rank {step.idle[0]} never took it")
        self._pairs = {pair.name: pair for pair in pairs}
        self._precisions |= ours.precisions | theirs.precisions
        self._precisions.update(dtype for pair in pairs for dtype in _dtypes(pair))
        gaps = {pair.name: measure(pair) for pair in pairs}
        self._check_weights({name: one.before for name, one in gaps.items()})
        try:
            self._check_gradients(gaps)
        except Differs as differs:
            found, obstacles = differs.difference, list(ours.obstacles | theirs.obstacles)
            if obstacles and ours.size != theirs.size and found.kind not in ("replicas", "factor"):
                raise Differs("incomparable", obstacles[0], line=found.line) from None
            raise
        self._check_settings()
        self._check_state(gaps)
        self._check_updates(gaps)
        self._distances |= {name: one.after.distance for name, one in gaps.items()}
        self._is_first = False

    def _tolerance(self, dtypes: Iterable[str]) -> float:
        if self._rtol is not None:
            return self._rtol
        return max((_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)

    def _of_weights(self, name: str) -> float:
        return self._tolerance(_dtypes(self._pairs[name]))

    def _check_weights(self, gaps: Mapping[str, Gap]) -> None:
        scales = _scales(gaps)
        try:
            self._check_replicas("weights before the step", gaps, scales, self._of_weights)
        except Differs as differs:
            if not self._is_first:
                raise
            found = differs.difference
            raise Differs("first weights", found.what, rows=found.rows, line=found.line) from None
        self._fail_on(
            "first weights" if self._is_first else "weights",
            [
                _row(name, gap, scales[name])
                for name, gap in gaps.items()
                if gap.distance
                > self._of_weights(name) * scales[name] + 2 * self._distances.get(name, 0)
            ],
        )

    def _check_gradients(self, every: Mapping[str, Gaps]) -> None:
        gaps = {name: one.gradient for name, one in every.items()}
        self.largest_gradient = max(self.largest_gradient, _typical(gaps))
        # Near a minimum gradients vanish, and their rounding does not.
        scales = _scales(gaps, least=self.largest_gradient / 100)
        base = self._tolerance(self._precisions)
        strict, tolerance = self._widened(base, [one.before for one in every.values()])
        self._widest = max(self._widest, tolerance)
        self._check_replicas("gradients", gaps, scales, lambda _: base)

        def beyond(limit: float) -> list[Row]:
            rows = (_row(name, gap, scales[name]) for name, gap in gaps.items())
            return [row for row in rows if row.error > limit]

        def common_factor(names: Iterable[str]) -> float | None:
            return _common_factor([(gaps[name], scales[name]) for name in names], tolerance)

        if (factor := common_factor(gaps)) is not None and abs(factor - 1) > strict:
            self._fail_on("factor", beyond(strict), factor=factor, tolerance=strict)
        if not (rows := beyond(tolerance)):
            return
        names = [row.name for row in rows]
        # One that is 0 on both sides says nothing about what agrees.
        agreeing = (name for name, gap in gaps.items() if gap.norm > scales[name] / 2)
        kind: Kind = "some gradients" if set(agreeing) - set(names) else "all gradients"
        if kind == "all gradients" and all(common_factor([name]) is not None for name in names):
            kind = "own factors"
        self._fail_on(kind, rows, factor=common_factor(names), tolerance=tolerance)

    def _widened(self, base: float, weights: Sequence[Gap]) -> tuple[float, float]:
        """For an error that is one clean factor, and for any other."""
        norm = math.hypot(*(gap.norm for gap in weights))
        if self._rtol is not None or not norm:
            return base, base
        self.drift = drift = math.hypot(*(gap.distance for gap in weights)) / norm
        strict = base + 10 * drift
        # A slight change puts some inputs of a ReLU on its other side, each at a full error.
        flips = max(2 * base, 4 * math.sqrt(drift), min(20 * math.sqrt(drift), 0.01))
        return min(strict, _LOOSEST), min(strict + flips, _LOOSEST)

    def _check_settings(self) -> None:
        for name, pair in self._pairs.items():
            wanted = next((one.settings for one in pair.reference if one.settings), {})
            for side, copies in zip(SIDES, (pair.run, pair.reference), strict=True):
                for one, (key, value) in itertools.product(copies, wanted.items()):
                    own = (one.settings or {}).get(key, value)
                    if not _is_close(own, value, self._rtol or 1e-6):
                        told = f"{key} of {name} is {own!r} on rank {one.rank} of {side}"
                        told += f", and {value!r} in the reference"
                        raise Differs("settings", told, line=one.line)

    def _check_state(self, every: Mapping[str, Gaps]) -> None:
        tolerance = 3 * self._widest if self._rtol else min(3 * self._widest, _LOOSEST)
        for name, pair in self._pairs.items():
            states = [one.state for one in (*pair.run, *pair.reference) if one.state is not None]
            keys = {key for one in states for key in one}
            if lone := {key for key in keys if not all(key in one for one in states)}:
                what = f"only some of the optimizers have {min(lone)} for {name}"
                raise Differs("state", what, line=pair.run[0].line)
        for key in dict.fromkeys(key for one in every.values() for key in one.state):
            gaps = {name: one.state[key] for name, one in every.items() if key in one.state}
            scales, limit = _scales(gaps), 0.0 if key == "step" else tolerance
            self._check_replicas(f"optimizers' {key}", gaps, scales, lambda _: limit)  # noqa: B023
            rows = (_row(name, gap, scales[name]) for name, gap in gaps.items())
            rows = (row for row in rows if row.error > max(limit, 1e-12))
            what = f"its {key} differs"
            if key == "step":
                gap = max(gaps.values(), key=lambda gap: gap.distance)
                what = f"its step is {gap.own_norm:g}, and {gap.norm:g} in the reference"
            self._fail_on("state", list(rows), what, tolerance=limit or None)

    def _check_updates(self, every: Mapping[str, Gaps]) -> None:
        after = {name: one.after for name, one in every.items()}
        self._check_replicas("weights after the step", after, _scales(after), self._of_weights)
        scales = _scales({name: one.update for name, one in every.items()})
        tolerance, rows = max(_OF_AN_UPDATE, 2 * self._widest), []
        for name, gaps in every.items():
            eps = max(torch.finfo(getattr(torch, one)).eps for one in _dtypes(self._pairs[name]))
            # The weights are rounded as they are stored, and decay acts on what they differ by.
            excused = eps * gaps.after.norm + gaps.before.distance / 10
            if gaps.update.distance > tolerance * scales[name] + excused:
                rows.append(_row(name, gaps.update, scales[name]))
        self._fail_on("update", rows, tolerance=tolerance)

    def _check_replicas(
        self,
        what: str,
        gaps: Mapping[str, Gap],
        scales: Mapping[str, float],
        tolerance_of: Callable[[str], float],
    ) -> None:
        for at, side in enumerate(SIDES):
            rows = [
                Row(name, _ratio(gap.spreads[at].distance, scales[name]), math.nan)
                for name, gap in gaps.items()
                if gap.spreads[at].distance > tolerance_of(name) * scales[name]
            ]
            if rows:
                one, other = gaps[max(rows, key=lambda row: row.error).name].spreads[at].holders
                where = " of the reference" * (side == SIDES[1])
                self._fail_on(
                    "replicas", rows, f"the {what} differ between {one} and {other}{where}"
                )

    def _fail_on(self, kind: Kind, rows: Sequence[Row], what: str = "", **details: object) -> None:
        if rows := sorted(rows, key=lambda row: -float(f"{row.error:.2g}")):
            raise Differs(
                kind, what, rows=rows, line=self._pairs[rows[0].name].run[0].line, **details
            )


def _dtypes(pair: Pair) -> set[str]:
    return {one.before.dtype for one in (*pair.run, *pair.reference)}


def _typical(gaps: Mapping[str, Gap]) -> float:
    """The root mean square of all the reference's elements."""
    elements = sum(gap.elements for gap in gaps.values())
    return math.hypot(*(gap.norm for gap in gaps.values())) / math.sqrt(elements or 1)


def _scales(gaps: Mapping[str, Gap], least: float = 0.0) -> dict[str, float]:
    """What each distance is measured against."""
    floor = _NOISE_FLOOR * max(_typical(gaps), least)
    return {name: max(gap.norm, floor * math.sqrt(gap.elements)) for name, gap in gaps.items()}


def _common_factor(some: Sequence[tuple[Gap, float]], tolerance: float) -> float | None:
    """The one factor that explains nearly all of these gaps, each given with its scale."""
    if not (weight := sum(gap.norm**2 for gap, _ in some)):
        return None
    factor = sum(gap.factor * gap.norm**2 for gap, _ in some) / weight
    limit = min(tolerance * abs(factor), abs(factor - 1) / 4)
    rests = ((math.hypot(gap.residual, (gap.factor - factor) * gap.norm), at) for gap, at in some)
    return factor if all(rest <= limit * scale for rest, scale in rests) else None


def _row(name: str, gap: Gap, scale: float) -> Row:
    return Row(name, _ratio(gap.distance, scale), _ratio(gap.own_norm, gap.norm))


def _ratio(one: float, other: float) -> float:
    return one / other if other else math.inf if one else 0.0


def _is_close(one: Any, other: Any, rtol: float) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple) and len(one) == len(other):
        return all(_is_close(*two, rtol) for two in zip(one, other, strict=True))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=rtol)
    return bool(one == other)
