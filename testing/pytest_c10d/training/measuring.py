"""Reduces one parameter's tensors in two runs to a few numbers, loading few tensors at once."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from . import gaps, storage
from .differences import SIDES, Differs
from .gaps import Gap, Spread
from .joining import join
from .pairing import Pair, Side
from .records import ParameterUpdate, Piece

Held = Sequence[tuple[int, Piece]]
"""One tensor's pieces, each with its rank."""
_Reader = Callable[[str, Side], tuple[torch.Tensor, Spread]]


class Gaps(NamedTuple):
    """How one parameter differs from the reference's, at each stage of one step."""

    before: Gap
    gradient: Gap
    state: dict[str, Gap]
    after: Gap
    update: Gap
    """The gap between the step's changes, in the elements whose gradient and state agree."""


class Changes(NamedTuple):
    """How one tensor has changed in each run, outside an optimizer's step."""

    change: Gap
    """The gap between the two runs' changes."""
    value: Gap
    """The gap between the two runs' tensors, after the change."""
    epsilon: float
    """The epsilon of the coarsest dtype that the tensor has had."""


def measure(pair: Pair) -> Gaps:
    """Returns the gaps of one parameter in one step.

    It raises `Differs` if the two sides' tensors cannot be joined, differ in shape, or are not
    finite.
    """
    # The weight comes first, since its shape says best why two runs do not fit each other.
    before = _both(pair, "the weight", _weight_in)[1]
    gradients, gradient = _both(pair, "the gradient", _gradient_in)
    # Adam makes a full step of a gradient that is only rounding noise. So the update is compared
    # only in the elements that agree.
    agrees = gaps.agreeing(*gradients)
    del gradients
    state = {}
    for key in _kept_by_all(pair):
        values, state[key] = _both(pair, f"the optimizer's {key}", _in_state(key))
        if values[1].shape == agrees.shape:
            agrees &= gaps.agreeing(*values)
        del values
    updates, after = _both(pair, "the new weight", _new_weight_in)
    for at, side in enumerate((pair.run, pair.reference)):
        updates[at] = _difference(updates[at], _weight_in(pair.name, side)[0])
        updates[at].mul_(agrees)
    return Gaps(before, gradient, state, after, gaps.between(*updates))


def changes(name: str, run: tuple[Held, Held], reference: tuple[Held, Held]) -> Changes | None:
    """Compares how a tensor has changed in each run, given its earlier and its later pieces.

    None means that the tensor has changed in neither run.
    """
    both = (run, reference)
    if all(_files(earlier) == _files(later) for earlier, later in both):
        return None
    values = [_first_copy(name, later) for _, later in both]
    if values[0].shape != values[1].shape:
        raise Differs("shapes", f"{name} has another shape than in the reference")
    value = gaps.between(*values)
    for at, (earlier, _) in enumerate(both):
        old = _first_copy(name, earlier)
        if old.shape == values[at].shape:
            values[at] = _difference(values[at], old)
    change = gaps.between(*values)
    dtypes = {piece.dtype for times in both for held in times for _, piece in held}
    return Changes(change, value, epsilon_of(*dtypes)) if change.norm or change.own_norm else None


def epsilon_of(*dtypes: str) -> float:
    """Returns the distance from 1 to the next number, in the coarsest of the named dtypes."""
    # TF32 has float16's digits.
    known = (getattr(torch, "float16" if name == "tf32" else name, None) for name in dtypes)
    floating = (one for one in known if one and (one.is_floating_point or one.is_complex))
    return max((torch.finfo(one).eps for one in floating), default=0.0)


def states_in(side: Side) -> list[dict[str, Piece]]:
    """Returns the optimizer's state of one parameter, from each rank that has it.

    Empty states are left out if some rank has a full one, since under Muon one rank owns each
    state.
    """
    states = [one.state for one in side if one.state is not None]
    return [state for state in states if state] or states


def _files(held: Held) -> list[str]:
    return [piece.file for _, piece in _of_one_copy(held)]


def _first_copy(name: str, held: Held) -> torch.Tensor:
    return join(name, [(f"rank {rank}", piece) for rank, piece in _of_one_copy(held)])[0]


def _of_one_copy(held: Held) -> Held:
    """Returns the pieces of one copy of a tensor: all if it is distributed, and else the first.

    The ranks' copies need not agree. Rank 0 alone may keep an average, or load the best weights at
    the end.
    """
    return held if held[0][1].placements or held[0][1].start is not None else held[:1]


def _difference(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """Returns `new - old`, in the memory of `new` where it can.

    No wider dtype is needed for floats, since the difference between near values is exact.
    """
    can_subtract = (new.is_floating_point() and new.element_size() > 1) or new.is_complex()
    if not (can_subtract and new.dtype == old.dtype):
        new = new.double()
        old = old.double()
    return new.sub_(old)


def _kept_by_all(pair: Pair) -> list[str]:
    """Returns the keys of the optimizer's state that both sides have, on each rank with a state."""
    ours = states_in(pair.run)
    theirs = states_in(pair.reference)
    keys = theirs[0] if ours and theirs else ()
    return [key for key in keys if all(key in state for state in (*ours, *theirs))]


def _both(pair: Pair, what: str, whole_of: _Reader) -> tuple[list[torch.Tensor], Gap]:
    """Loads one whole tensor from each side, and returns the two with their gap."""
    ours, our_spread = whole_of(pair.name, pair.run)
    theirs, their_spread = whole_of(pair.name, pair.reference)
    if ours.shape != theirs.shape:
        told = f"{what} of {pair.name} is {list(ours.shape)}"
        told += f", and {list(theirs.shape)} in the reference"
        is_plain = not any(one.before.placements for one in (*pair.run, *pair.reference))
        is_a_piece = is_plain and len(pair.run) != len(pair.reference)
        raise Differs("sharded by hand" if is_a_piece else "shapes", told)
    gap = gaps.between(ours, theirs)._replace(spreads=(our_spread, their_spread))
    # The reference is checked first, since the run is not to blame if both have diverged.
    if not math.isfinite(gap.norm + their_spread.distance):
        raise Differs("diverged", f"{what} of {pair.name} has NaN or infinity in {SIDES[1]}")
    if not math.isfinite(gap.own_norm + our_spread.distance):
        raise Differs("not finite", f"{what} of {pair.name} has NaN or infinity in {SIDES[0]}")
    return [ours, theirs], gap


def _weight_in(name: str, side: Side) -> tuple[torch.Tensor, Spread]:
    return _whole(name, side, lambda one: one.before)


def _new_weight_in(name: str, side: Side) -> tuple[torch.Tensor, Spread]:
    return _whole(name, side, lambda one: one.after)


def _in_state(key: str) -> _Reader:
    return lambda name, side: _whole(name, side, lambda one: (one.state or {}).get(key))


def _gradient_in(name: str, side: Side) -> tuple[torch.Tensor, Spread]:
    """Returns one side's whole gradient, and how far apart its replicas are.

    A rank without a gradient counts as having zeros. If the optimizer itself reduces the ranks'
    gradients, their mean is returned.
    """
    having = [one for one in side if one.gradient and math.prod(one.gradient.shape)]
    if not having:
        return torch.zeros(side[0].before.whole_shape, device="cpu"), Spread()
    whole, spread = _whole(name, side, lambda one: one.gradient)
    if lacking := next((one for one in side if not one.gradient), None):
        holders = (_holder(having[0], side), _holder(lacking, side))
        return whole, max(spread, Spread(gaps.between(whole, whole).norm, holders))
    if spread.distance and _is_reduced_in_the_step(side):
        whole = whole.to(torch.promote_types(whole.dtype, torch.float32)).zero_()
        for one in side:
            assert one.gradient is not None
            whole.add_(storage.load(one.gradient), alpha=1 / len(side))
        return whole, Spread()
    return whole, spread


def _is_reduced_in_the_step(side: Side) -> bool:
    """Tells whether the optimizer has turned the ranks' own gradients into one common update."""
    is_plain = all(one.before.shape == one.before.whole_shape for one in side)
    is_reduced_before = any(one.replicated_on or one.before.placements for one in side)
    updates = {(one.before.file, one.after.file) for one in side}
    is_one_update = len(updates) == 1 and len(set(*updates)) == 2
    has_a_tie = len({one.rank for one in side}) < len(side)
    return is_plain and is_one_update and not (is_reduced_before or has_a_tie)


def _whole(
    name: str, side: Side, piece_of: Callable[[ParameterUpdate], Piece | None]
) -> tuple[torch.Tensor, Spread]:
    return join(name, [(_holder(one, side), piece) for one in side if (piece := piece_of(one))])


def _holder(one: ParameterUpdate, side: Side) -> str:
    """Returns the words for who holds a piece: its rank, and also its name if it is tied."""
    is_tied = any(other.names[0] != one.names[0] for other in side)
    return f"{one.names[0]} on rank {one.rank}" if is_tied else f"rank {one.rank}"
