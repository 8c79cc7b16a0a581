"""Puts a tensor together from the ranks' pieces, and measures how far its replicas are apart."""

import math
from collections.abc import Callable, Sequence

import torch

from . import gaps, storage
from .differences import Differs
from .gaps import Spread
from .records import Piece

_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def join(name: str, pieces: Sequence[tuple[str, Piece]]) -> tuple[torch.Tensor, Spread]:
    """Returns the whole tensor that the pieces make up, and how far apart its replicas are.

    Each piece comes with the words for its holder, such as "rank 1". Where pieces are replicas of
    each other, the first goes into the tensor.
    """
    layouts: dict[object, list[tuple[str, Piece]]] = {}
    for holder, piece in pieces:
        if piece.whole_shape != pieces[0][1].whole_shape:
            first = f"{list(pieces[0][1].whole_shape)} on {pieces[0][0]}"
            raise Differs(
                "sharded by hand", f"{name} is {first}, and {list(piece.whole_shape)} on {holder}"
            )
        layouts.setdefault(piece.placements, []).append((holder, piece))
    (holder, whole, spread), *others = (
        (some[0][0], *_join_alike(name, some)) for some in layouts.values()
    )
    for other_holder, other, own in others:
        spread = max(spread, own, Spread(_distance(whole, other), (holder, other_holder)))
    return whole, spread


def _join_alike(name: str, pieces: Sequence[tuple[str, Piece]]) -> tuple[torch.Tensor, Spread]:
    """Joins pieces that all have the same placements, as `join` does."""
    first = pieces[0][1]
    replicas: dict[tuple[int, ...], dict[str, tuple[str, Piece]]] = {}
    for holder, piece in pieces:
        replicas.setdefault(_place_of(piece), {}).setdefault(piece.file, (holder, piece))
    if first.start is None:
        wanted = math.prod(one.ranks for one in first.placements if one.kind != "replicate")
        is_whole = len(replicas) >= wanted
    else:
        is_whole = sum(length for _, length in replicas) == math.prod(first.whole_shape)
    if not is_whole:
        raise Differs("one side", f"only some of the ranks that share {name} have updated it")
    parts = {}
    spread = Spread()
    for place, distinct in replicas.items():
        (holder, piece), *others = distinct.values()
        parts[place] = storage.load(piece)
        for other_holder, other in others:
            distance = _distance(parts[place], storage.load(other))
            spread = max(spread, Spread(distance, (holder, other_holder)))
    if first.start is not None:
        return torch.cat([parts[place] for place in sorted(parts)]).view(first.whole_shape), spread
    return _assemble(parts, first, ()), spread


def _place_of(piece: Piece) -> tuple[int, ...]:
    """Returns a key that a piece shares with its replicas, and with no other piece."""
    if piece.start is not None:
        return piece.start, *piece.shape
    places = zip(piece.placements, piece.coordinate, strict=True)
    return tuple(0 if placement.kind == "replicate" else at for placement, at in places)


def _assemble(
    parts: dict[tuple[int, ...], torch.Tensor], like: Piece, above: tuple[int, ...]
) -> torch.Tensor:
    """Joins the parts along the mesh's dimensions, from the last dimension to the first.

    `above` has the coordinates in the earlier dimensions, and selects the parts to join.
    """
    if len(above) == len(like.placements):
        return parts[above]
    placement = like.placements[len(above)]
    count = 1 if placement.kind == "replicate" else placement.ranks
    some = [_assemble(parts, like, (*above, at)) for at in range(count)]
    first, *rest = some
    if placement.kind == "partial":
        first = first.to(torch.promote_types(first.dtype, torch.float32))
        for one in rest:
            first = _COMBINE.get(placement.reduce_op, torch.mul)(first, one)
        return first / count if placement.reduce_op == "avg" else first
    if not rest:
        return first
    joined = torch.cat(some, placement.dim)
    if placement.split_factor == 1:
        return joined
    # With FSDP over tensor parallelism, a rank has one slice of each shard of the other dimension.
    strides = _chunks(range(joined.shape[placement.dim]), placement.split_factor)
    order = [index for at in range(count) for one in strides for index in _chunks(one, count)[at]]
    return joined.index_select(placement.dim, torch.tensor(order, device="cpu").argsort())


def _chunks(indices: range, count: int) -> list[range]:
    """Cuts a range as `torch.chunk` would, and adds empty chunks at the end to make `count`."""
    length = math.ceil(len(indices) / count)
    return [indices[at * length : (at + 1) * length] for at in range(count)]


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    """Returns the distance between two tensors.

    A NaN becomes infinity, since it would otherwise never count as the largest distance.
    """
    distance = gaps.between(one, other).distance
    return math.inf if math.isnan(distance) else distance
