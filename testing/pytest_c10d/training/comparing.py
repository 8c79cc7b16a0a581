"""Finds the first step at which a run differs from its reference, and the kind of difference.

The run is the training under test, and the reference is the training that it should match, such as
the same program on one rank. In the code they are `ours` and `theirs`, and each is a "side".

The comparison goes through both sides' steps together. For each step, `pairing` matches the two
sides' parameters, and `measuring` reduces each pair of tensors to a `Gap` of a few numbers. Then
the step is checked in the order in which it happened:

1. The weights before the step. A weight that is new to the comparison must be close to the
   reference's. For a weight that has been stepped before, `outside` compares how each side has
   changed it since.
2. The gradients. `noise` judges them, and measures how much rounding has moved them. The
   tolerances of the later checks come from that measurement.
3. The buffers and the other state that no optimizer has, which `outside` compares too.
4. The optimizer's settings, such as its learning rate.
5. The optimizer's state, such as Adam's averages.
6. The update, which is what the step has added to each weight.

The checks of weights, gradients and state also compare the replicas within each side, since ranks
that hold copies of one tensor must agree with each other.

The first check that fails raises `Differs`, which ends the comparison. All that came earlier has
agreed, so this difference is the cause of any later ones. For example, take a loss that is summed
where it should be averaged. In step 1 the weights agree, and the gradients are a multiple of the
reference's. That factor is reported, and the optimizer's state, which differs too, is not.

Equal gradients can be expected only from equal samples. So before differing gradients are blamed
on the program, `samples` checks that both sides saw the same global batch. If they did not, the
result is an obstacle (the runs could not be compared), and not a fault (the program is wrong).

A pass vouches only for what was compared. Whatever is neither close nor clearly wrong is listed in
`Outcome.not_compared`, and a comparison in which no gradient has agreed does not pass.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..protocol.text import in_ranges, name_ranks
from . import noise, pairing, samples
from .differences import SIDES, Difference, Differs, Kind, Outcome, Row
from .gaps import Gap, ratio
from .measuring import Gaps, epsilon_of, measure, states_in
from .outside import Outside
from .pairing import Pair
from .steps import Step

_UPDATE_TOLERANCE = 0.05
"""The relative difference that is allowed in any update.

Some optimizers, such as Muon, compute in bfloat16 whatever the gradients' dtype is.
"""
_FIRST_WEIGHTS_TOLERANCE = 1e-4
_GRADIENTS = ("own factors", "some gradients", "all gradients")
_ALONE = Difference("no world", "each rank has trained alone, and made no distributed call")


def compare(
    run: Sequence[Step], reference: Sequence[Step], rtol: float | None, ignore: Sequence[str]
) -> Outcome:
    """Returns the first difference between a run and its reference, and what was not compared."""
    for side, steps in zip(SIDES, (run, reference), strict=True):
        if found := of_one_run(side, steps):
            return Outcome(found)
    comparison = _Comparison(rtol, ignore)
    found = comparison.first_difference(run, reference)
    not_compared = comparison.not_compared()
    if run[0].is_alone:
        not_compared.append("how the ranks work together, since they made no distributed call")
    is_unexplained = found is None or found.kind == "samples"
    if is_unexplained and (twins := twins_in(run)) and run[0].size != reference[0].size:
        # Equal samples alone are no fault, since a test may well give each rank the same made-up
        # batch. They are one if the runs differ, or if a DataLoader gave them out.
        if found or "loader" in run[0].changes:
            return Outcome(twins)
        not_compared.append(f"how the ranks' gradients are combined, since {twins.what}")
    if found and found.kind == "samples" and (repeats := samples.repeats(run, reference)):
        return Outcome(Difference("repeats", "{} of the first {}".format(*repeats)))
    return Outcome(found, not_compared)


def of_one_run(side: str, steps: Sequence[Step]) -> Difference | None:
    """Returns what keeps a run from being compared with any other run, or None."""
    if not steps:
        return Difference("no steps", side)
    if alone := next((step for step in steps if step.size > 1 and not step.has_world), None):
        return Difference("no world", f"the ranks of {side} never formed a world of {alone.size}")
    return None


def twins_in(run: Sequence[Step]) -> Difference | None:
    """Returns the difference to report if some ranks trained on the same samples in every step."""
    if not all(map(samples.twins, run)):
        return None
    if run[0].is_alone:
        return _ALONE
    what = f"{name_ranks(samples.twins(run[0]))} train on the same samples"
    return Difference("twins", what, step=1, line=run[0].parameters[0].line)


class _Comparison:
    """One pass through two runs' steps, with the noise and the notes that it has gathered."""

    _pairs: dict[str, Pair]
    """The parameters of the step that is being checked, by name."""

    def __init__(self, rtol: float | None, ignore: Sequence[str]) -> None:
        self._rtol = rtol
        self._ignore = ignore
        self._noise = noise.Noise(rtol)
        self._outside = Outside(rtol, ignore)
        self._precisions: set[str] = set()
        self._unsure: dict[str, list[int]] = {}
        """For each parameter, the steps in which its gradient could not be told from noise."""
        self._notes: list[str] = []
        self._number = 0
        """The number of the step that is being checked, counted from 1."""
        self._has_agreed = False
        """Whether any gradient that is not zero has agreed with the reference's so far."""

    def first_difference(self, run: Sequence[Step], reference: Sequence[Step]) -> Difference | None:
        """Checks the steps in order, and returns the first difference, or None if there is none."""
        for self._number, (ours, theirs) in enumerate(zip(run, reference, strict=False), 1):
            try:
                self._check_step(ours, theirs)
                if self._number == len(run) == len(reference):
                    self._outside.check_ending(ours, theirs, self._noise)
            except Differs as differs:
                found = self._in_the_light_of_the_samples(differs.difference, run, reference)
                if found is None:
                    return None
                line = found.line or ours.parameters[0].line
                return found._replace(step=self._number, line=line, drift=self._noise.drift)
        if len(run) != len(reference):
            return Difference("step counts")
        if not self._noise.largest_gradient:
            return Difference("no gradients")
        return None if self._has_agreed else Difference("all noise")

    def not_compared(self) -> list[str]:
        """Returns a phrase for each thing that the comparison has left out, with the reason."""
        by_steps: dict[str, list[str]] = {}
        for name, steps in self._unsure.items():
            which = f"in step{'s' * (len(steps) > 1)} {in_ranges(steps)}"
            by_steps.setdefault(which, []).append(name)
        unsure = "; ".join(f"{', '.join(names)} {which}" for which, names in by_steps.items())
        gradients = [f"gradients that cannot be told from rounding: {unsure}"] if unsure else []
        return [*gradients, *self._outside.not_compared(), *self._notes]

    def _in_the_light_of_the_samples(
        self, found: Difference, run: Sequence[Step], reference: Sequence[Step]
    ) -> Difference | None:
        """Returns the difference to report, since other samples may explain other gradients.

        None means that the comparison ends here without a difference: earlier steps have agreed,
        and in this step a sampler has repeated or dropped samples.
        """
        if found.kind not in ("factor", *_GRADIENTS):
            return found
        ours = run[self._number - 1]
        theirs = reference[self._number - 1]
        match = samples.match(run, reference, self._number - 1)
        if match == "padded" and self._has_agreed and ours.size != theirs.size:
            self._notes.append(
                f"anything from step {self._number} on, where a sampler repeats or drops samples "
                "to give each rank as many. A dataset that the global batch divides avoids that"
            )
            return None
        if found.kind == "factor":
            return found
        if match in ("other", "padded"):
            own = samples.of(ours).samples
            other = samples.of(theirs).samples
            shared = len(own) - len(samples.unmatched(own, other)[0])
            counts = f"this run saw {len(own)}, the reference {len(other)}, and they share {shared}"
            return Difference("samples", counts)
        obstacles = list(ours.obstacles | theirs.obstacles)
        if obstacles and ours.size != theirs.size:
            return Difference("incomparable", obstacles[0], line=found.line)
        return found

    def _check_step(self, ours: Step, theirs: Step) -> None:
        """Raises `Differs` at the first thing in which one step differs from the reference's."""
        for side, step in zip(SIDES, (ours, theirs), strict=True):
            if step.idle:
                raise Differs("idle ranks", f"in {side}, rank {step.idle[0]} never took it")
        pairs = pairing.pair(ours.parameters, theirs.parameters, self._ignore)
        self._pairs = {pair.name: pair for pair in pairs}
        self._precisions |= ours.precisions | theirs.precisions
        self._precisions.update(dtype for pair in pairs for dtype in _dtypes(pair))
        gaps = {pair.name: measure(pair) for pair in pairs}
        self._check_weights(gaps, is_first=ours.is_first or theirs.is_first)
        self._outside.check_weights(pairs)
        self._check_gradients(gaps)
        if self._number == 1 and not (ours.is_first or theirs.is_first):
            # Both recordings are slices. Their optimizers' state holds the noise of the steps that
            # were cut off, which has not been measured.
            self._noise.widest = self._noise.rough
        self._outside.check_others(ours, theirs, self._noise)
        self._check_settings()
        self._check_state(gaps)
        self._check_updates(gaps)
        self._outside.note_step(pairs, {name: one.after for name, one in gaps.items()})

    def _check_weights(self, every: Mapping[str, Gaps], *, is_first: bool) -> None:
        """Checks that replicas agree, and compares each weight that no earlier step has had.

        `is_first` says whether this step is the first of its launch on either side.
        """
        gaps = {name: one.before for name, one in every.items()}
        scales = noise.scales_of(gaps)
        kind: Kind = "first replicas" if self._number == 1 else "replicas"
        self._check_replicas("weights before the step", gaps, scales, kind=kind)
        rows = []
        for name, gap in gaps.items():
            # Weights are not compared at the start of two slices, since rounding has already taken
            # the runs apart there.
            if self._outside.knows(name) or (self._number == 1 and not is_first):
                continue
            dtypes = _dtypes(self._pairs[name])
            of_a_cast = epsilon_of(*dtypes) * (len(dtypes) > 1)
            if gap.distance > (self._rtol or _FIRST_WEIGHTS_TOLERANCE + of_a_cast) * scales[name]:
                rows.append(_row(name, gap, scales[name]))
        self._fail_on("first weights" if self._number == 1 else "weights", rows)

    def _check_gradients(self, every: Mapping[str, Gaps]) -> None:
        gaps = {name: one.gradient for name, one in every.items()}
        weights = {name: one.before for name, one in every.items()}
        wrong = self._noise.judge(weights, gaps, epsilon_of(*self._precisions))
        scales = self._noise.scales
        self._check_replicas("gradients", gaps, scales, self._noise.rounding)
        if wrong:
            rows = [_row(name, gaps[name], gaps[name].norm or scales[name]) for name in wrong.names]
            self._fail_on(wrong.kind, rows, factor=wrong.factor, tolerance=wrong.tolerance)
        for name in self._noise.unsure:
            self._unsure.setdefault(name, []).append(self._number)
        self._has_agreed |= any(gaps[name].norm for name in gaps.keys() - self._noise.unsure)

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
        for name, pair in self._pairs.items():
            states = [*states_in(pair.run), *states_in(pair.reference)]
            keys = {key for one in states for key in one}
            if lone := {key for key in keys if not all(key in one for one in states)}:
                what = f"only some of the optimizers have {min(lone)} for {name}"
                raise Differs("state", what, line=pair.run[0].line)
        # The state is made of the gradients so far, or of their squares, so it has their noise.
        tolerance = 3 * self._noise.smooth + 5 * self._noise.widest
        for key in dict.fromkeys(key for one in every.values() for key in one.state):
            gaps = {name: one.state[key] for name, one in every.items() if key in one.state}
            scales = noise.scales_of(gaps)
            limit = 0.0 if key == "step" else tolerance
            self._check_replicas(f"optimizers' {key}", gaps, scales, limit)
            rows = (_row(name, gap, scales[name]) for name, gap in gaps.items())
            rows = (row for row in rows if row.error > max(limit, 1e-12))
            what = f"its {key} differs"
            if key == "step":
                gap = max(gaps.values(), key=lambda gap: gap.distance)
                what = f"its step is {gap.own_norm:g}, and {gap.norm:g} in the reference"
            self._fail_on("state", list(rows), what, tolerance=limit or None)

    def _check_updates(self, every: Mapping[str, Gaps]) -> None:
        after = {name: one.after for name, one in every.items()}
        self._check_replicas("weights after the step", after, noise.scales_of(after))
        scales = noise.scales_of({name: one.update for name, one in every.items()})
        # An optimizer that takes a matrix function of its gradient magnifies the noise in it.
        tolerance = _UPDATE_TOLERANCE + 2 * self._noise.rough + 5 * self._noise.widest
        rows = []
        for name, gaps in every.items():
            # Two things are excused: the weights are rounded as they are stored, and weight decay
            # acts on the difference that they had before the step.
            epsilon = epsilon_of(*_dtypes(self._pairs[name]))
            excused = epsilon * gaps.after.norm + gaps.before.distance / 10
            is_a_multiple = gaps.update.is_a_multiple and name not in self._unsure
            share = _UPDATE_TOLERANCE + self._noise.smooth if is_a_multiple else tolerance
            if gaps.update.distance > share * scales[name] + excused:
                rows.append(_row(name, gaps.update, scales[name]))
        self._fail_on("update", rows)

    def _check_replicas(
        self,
        what: str,
        gaps: Mapping[str, Gap],
        scales: Mapping[str, float],
        tolerance: float | None = None,
        kind: Kind = "replicas",
    ) -> None:
        """Raises `Differs` if the ranks of one side hold copies of a tensor that disagree.

        Without a `tolerance`, the copies may differ by the rounding of the parameter's own dtype.
        """
        for at, side in enumerate(SIDES):
            rows = [
                Row(name, ratio(gap.spreads[at].distance, scales[name]), math.nan)
                for name, gap in gaps.items()
                if gap.spreads[at].distance > self._or_rounding(tolerance, name) * scales[name]
            ]
            if rows:
                one, other = gaps[max(rows, key=lambda row: row.error).name].spreads[at].holders
                where = " of the reference" * (side == SIDES[1])
                self._fail_on(kind, rows, f"the {what} differ between {one} and {other}{where}")

    def _or_rounding(self, tolerance: float | None, name: str) -> float:
        """Returns `tolerance`, or else the user's `rtol`, or else the parameter's rounding."""
        if tolerance is not None:
            return tolerance
        return self._rtol or noise.rounding_of(epsilon_of(*_dtypes(self._pairs[name])))

    def _fail_on(self, kind: Kind, rows: Sequence[Row], what: str = "", **details: object) -> None:
        """Raises `Differs` if there are any rows, with the worst row first."""
        if rows := sorted(rows, key=lambda row: -float(f"{row.error:.2g}")):
            raise Differs(
                kind, what, rows=rows, line=self._pairs[rows[0].name].run[0].line, **details
            )


def _dtypes(pair: Pair) -> set[str]:
    return {one.before.dtype for one in (*pair.run, *pair.reference)}


def _row(name: str, gap: Gap, scale: float) -> Row:
    return Row(name, ratio(gap.distance, scale), ratio(gap.own_norm, gap.norm))


def _is_close(one: Any, other: Any, rtol: float) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple) and len(one) == len(other):
        return all(_is_close(*two, rtol) for two in zip(one, other, strict=True))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=rtol)
    return bool(one == other)
