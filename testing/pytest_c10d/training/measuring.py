"""Reduces one parameter's tensors on both sides to a few numbers, so that only it is in memory."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .differences import Differs
from .joining import Spread, join
from .pairing import Pair, Side
from .records import ParameterUpdate, Piece

SIDES = ("this run", "the reference")
_AGREEING = 0.01


class Gap(NamedTuple):
    """How one tensor of a run compares with the reference's. All lengths are Euclidean."""

    distance: float
    norm: float
    """The reference's."""
    own_norm: float
    factor: float
    """The multiple of the reference's tensor that is nearest."""
    residual: float
    """The distance from that multiple."""
    elements: int
    spreads: tuple[Spread, Spread] = (Spread(), Spread())


class Gaps(NamedTuple):
    """Of one parameter in one step."""

    before: Gap
    gradient: Gap
    state: dict[str, Gap]
    after: Gap
    update: Gap
    """Of the step's change, in the elements whose gradient and state agree."""


def measure(pair: Pair) -> Gaps:
    before, before_gap = _both(pair, "the weight", lambda one: one.before)
    gradient, gradient_gap = _both(pair, "the gradient", lambda one: one.gradient, like=before[1])
    # Adam makes a full step of a gradient that is only rounding noise, so those are left out.
    agrees, state = _agree(*gradient), {}
    del gradient
    for key in _kept_by_all(pair):
        values, state[key] = _both(pair, f"the optimizer's {key}", _in_state(key))
        if values[1].shape == agrees.shape:
            agrees &= _agree(*values)
    after, after_gap = _both(pair, "the new weight", lambda one: one.after)
    changes = ((new - old) * agrees for new, old in zip(after, before, strict=True))
    return Gaps(before_gap, gradient_gap, state, after_gap, _gap(*changes))


def _kept_by_all(pair: Pair) -> list[str]:
    ours, theirs = ([one.state for one in side if one.state is not None] for side in pair[1:])
    keys = theirs[0] if ours and theirs else ()
    return [key for key in keys if all(key in state for state in (*ours, *theirs))]


def _in_state(key: str) -> Callable[[ParameterUpdate], Piece | None]:
    return lambda one: (one.state or {}).get(key)


def _both(
    pair: Pair,
    what: str,
    piece_of: Callable[[ParameterUpdate], Piece | None],
    like: torch.Tensor | None = None,
) -> tuple[Sequence[torch.Tensor], Gap]:
    """With `like`, a rank that has no such tensor counts as having zeros."""
    joined = [_whole(pair.name, side, piece_of, like) for side in (pair.run, pair.reference)]
    (ours, our_spread), (theirs, their_spread) = joined
    if ours.shape != theirs.shape:
        told = f"{what} of {pair.name} is {list(ours.shape)}"
        told += f", and {list(theirs.shape)} in the reference"
        is_plain = not any(one.before.placements for one in (*pair.run, *pair.reference))
        is_a_piece = is_plain and len(pair.run) != len(pair.reference)
        raise Differs("sharded by hand" if is_a_piece else "shapes", told)
    gap = _gap(ours, theirs)._replace(spreads=(our_spread, their_spread))
    for side, norm, spread in zip(SIDES, (gap.own_norm, gap.norm), gap.spreads, strict=True):
        if not math.isfinite(norm + spread.distance):
            raise Differs("not finite", f"{what} of {pair.name} has NaN or infinity in {side}")
    return (ours, theirs), gap


def _whole(
    name: str,
    side: Side,
    piece_of: Callable[[ParameterUpdate], Piece | None],
    like: torch.Tensor | None,
) -> tuple[torch.Tensor, Spread]:
    is_tied = len({one.names[0] for one in side}) > 1
    held = [(f"{one.names[0]} on " * is_tied + f"rank {one.rank}", piece_of(one)) for one in side]
    pieces = [(holder, piece) for holder, piece in held if piece]
    if like is not None and not pieces:
        return torch.zeros_like(like), Spread()
    whole, spread = join(name, pieces)
    if like is not None and len(pieces) < len(held):
        lacking = next(holder for holder, piece in held if not piece)
        spread = max(spread, Spread(_norm(whole), (pieces[0][0], lacking)))
    return whole, spread


def _agree(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    return (ours - theirs).abs() <= theirs.abs().mul_(_AGREEING)


def _gap(ours: torch.Tensor, theirs: torch.Tensor) -> Gap:
    norm, own_norm = _norm(theirs), _norm(ours)
    factor = (
        float(torch.vdot(theirs.reshape(-1), ours.reshape(-1)).real) / norm / norm if norm else 0.0
    )
    residual = _norm(torch.sub(ours, theirs, alpha=factor))
    distance = math.hypot(residual, (factor - 1) * norm)
    return Gap(distance, norm, own_norm, factor, residual, ours.numel())


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))
