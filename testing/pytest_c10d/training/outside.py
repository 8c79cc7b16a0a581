"""Compares what changes outside the optimizer: weights between steps, buffers, and copies.

What is compared is each run's own change of a tensor, and not the tensor itself. So a change on one
side only needs no tolerance, however far rounding has taken the runs apart.
"""

import math
from collections.abc import Mapping, Sequence

from . import measuring, noise, pairing
from .differences import Differs, Kind, Row
from .gaps import Gap, ratio
from .measuring import Changes, Held
from .pairing import Pair, Side
from .steps import Step


class Outside:
    """The checks of what changes between steps. It remembers each tensor from the last step."""

    def __init__(self, rtol: float | None, ignore: Sequence[str]) -> None:
        self._rtol = rtol
        self._ignore = ignore
        self._pairs: dict[str, Pair] = {}
        self._distances: dict[str, float] = {}
        """For each weight, the distance between the two runs after its last step."""
        self._widest: dict[str, float] = {}
        """For each weight, the largest distance between the two runs so far."""
        self._per_element = 0.0
        """The largest distance of any weight so far, as a root mean square."""
        self._last: tuple[Step, Step] | None = None
        self._left_out: dict[str, dict[str, None]] = {}
        """For each reason, the names of what was not compared, in order."""

    def knows(self, name: str) -> bool:
        """Tells whether an earlier step has updated the named parameter."""
        return name in self._pairs

    def note_step(self, pairs: Sequence[Pair], after: Mapping[str, Gap]) -> None:
        """Remembers the weights as a step has left them, and how far apart the runs then were."""
        self._pairs |= {pair.name: pair for pair in pairs}
        for name, gap in after.items():
            self._distances[name] = gap.distance
            self._widest[name] = max(self._widest.get(name, 0.0), gap.distance)
            self._per_element = max(self._per_element, gap.distance / math.sqrt(gap.elements or 1))

    def not_compared(self) -> list[str]:
        """Returns a phrase for each reason why tensors were left out, with their names."""
        return [f"{why}: {pairing.listed(list(names))}" for why, names in self._left_out.items()]

    def check_weights(self, pairs: Sequence[Pair], kind: Kind = "weights") -> None:
        """Raises `Differs` if the runs changed a weight differently since its last step."""
        rows = []
        for name, ours, theirs in pairs:
            if not self.knows(name):
                continue
            last = self._pairs[name]
            changes = measuring.changes(
                name, (_after(last.run), _before(ours)), (_after(last.reference), _before(theirs))
            )
            if changes and self._is_wrong_for_a_weight(name, changes):
                rows.append(_row(name, changes.change))
        _fail_on(kind, rows)

    def check_others(self, ours: Step, theirs: Step, measured: noise.Noise) -> None:
        """Raises `Differs` if the runs changed a buffer or copy differently since the last step."""
        earlier = self._last
        self._last = (ours, theirs)
        if earlier is None:
            return
        # Pipeline stages number their layers as they like, so one name may mean two tensors.
        is_staged = any(one.stage is not None for one in (*ours.parameters, *theirs.parameters))
        rows = []
        for name in filter(self._counts, theirs.others | ours.others):
            run, reference = (
                (_held(old, name), _held(new, name))
                for old, new in zip(earlier, self._last, strict=True)
            )
            if any(piece is None for step in self._last for _, piece in step.others.get(name, ())):
                self._leave_out("state outside the optimizer that is too large to record", name)
            elif is_staged or not all((*run, *reference)):
                if any(old and new and old[0] != new[0] for old, new in (run, reference)):
                    self._leave_out("state outside the optimizer that has no twin", name)
            elif (changes := measuring.changes(name, run, reference)) is None:
                continue
            elif self._is_wrong_for_other_state(changes, measured):
                rows.append(_row(name, changes.change))
            elif changes.change.error > (self._rtol or noise.CLOSE):
                self._leave_out("changes that cannot be told from rounding", name)
        _fail_on("others", rows)

    def check_ending(self, ours: Step, theirs: Step, measured: noise.Noise) -> None:
        """Checks what both programs changed after their last steps, if both ran to their ends."""
        if ours.ending and theirs.ending:
            pairs = pairing.pair(ours.ending.parameters, theirs.ending.parameters, self._ignore)
            self.check_weights(pairs, "last weights")
            self.check_others(ours.ending, theirs.ending, measured)
        elif ours.ending or theirs.ending:
            self._leave_out("what only one run has reached", "the end of the program")

    def _counts(self, name: str) -> bool:
        return not any(pairing.is_named(name, pattern) for pattern in self._ignore)

    def _is_wrong_for_a_weight(self, name: str, changes: Changes) -> bool:
        change, value, epsilon = changes
        if not (change.norm and change.own_norm):
            # A clamp may take effect in one run only. It then brings the two runs nearer together.
            return not value.distance <= self._distances[name]
        rounding = 2 * epsilon * value.norm
        if change.is_a_multiple and change.distance > rounding:
            return change.error > (self._rtol or noise.CLOSE)
        return not change.distance <= rounding + 2 * self._widest[name] + self._of_rtol(value)

    def _is_wrong_for_other_state(self, changes: Changes, measured: noise.Noise) -> bool:
        change, value, epsilon = changes
        rounding = epsilon * value.norm
        if not math.isfinite(change.distance):
            # A value may be infinite on purpose, such as a best loss that starts at infinity.
            return math.isfinite(value.norm) and not math.isfinite(value.own_norm)
        if change.distance <= rounding:
            return False
        if not (change.norm and change.own_norm):
            return True
        share = 3 * measured.rough + 3 * measured.widest
        if change.is_a_multiple:
            return change.error > max(share, noise.CLOSE)
        of_the_weights = 2 * self._per_element * math.sqrt(change.elements)
        return change.distance > rounding + share * change.norm + of_the_weights

    def _of_rtol(self, value: Gap) -> float:
        return (self._rtol or 0) * value.norm

    def _leave_out(self, why: str, name: str) -> None:
        self._left_out.setdefault(why, {})[name] = None


def _before(side: Side) -> Held:
    return [(one.rank, one.before) for one in side]


def _after(side: Side) -> Held:
    return [(one.rank, one.after) for one in side]


def _held(step: Step, name: str) -> Held:
    return [(rank, piece) for rank, piece in step.others.get(name, ()) if piece]


def _row(name: str, change: Gap) -> Row:
    return Row(name, change.error, ratio(change.own_norm, change.norm))


def _fail_on(kind: Kind, rows: Sequence[Row]) -> None:
    if rows:
        raise Differs(kind, rows=sorted(rows, key=lambda row: -row.error))
