"""What a rank writes of its training. Each rank's log is a stream of pickled updates and calls."""

from typing import Literal, NamedTuple

from ..protocol.trace import Line


class Placement(NamedTuple):
    """What a DTensor does along one dimension of its mesh."""

    kind: Literal["replicate", "shard", "partial"]
    ranks: int
    """The length of that dimension."""
    dim: int = 0
    split_factor: int = 1
    """Above 1, the tensor was first cut into so many parts, and each of those is sharded."""
    reduce_op: str = ""


class Piece(NamedTuple):
    """What one rank has of a tensor."""

    file: str
    """Its name is the digest of its bytes, so equal pieces share one."""
    dtype: str
    shape: tuple[int, ...]
    whole_shape: tuple[int, ...]
    placements: tuple[Placement, ...] = ()
    coordinate: tuple[int, ...] = ()


class ParameterUpdate(NamedTuple):
    """What one step did to one parameter on one rank."""

    rank: int
    model: int
    names: tuple[str, ...]
    stage: int | None
    position: int
    replicated_on: tuple[int, ...]
    line: Line
    before: Piece
    gradient: Piece | None
    after: Piece
    state: dict[str, Piece] | None
    """None, like the settings, where another rank's optimizer has it, as under ZeRO."""
    settings: dict[str, object] | None


class Update(NamedTuple):
    """One call of an optimizer's `step` on one rank."""

    parameters: tuple[ParameterUpdate, ...]
    joins: int
    precisions: frozenset[str]
    """The dtypes that the rank has computed in so far."""
    obstacles: tuple[str, ...]
    """What would keep a run of another size from having the same gradients."""


class RecordedCall(NamedTuple):
    """One rank's call of the backend."""

    step: int | None
    """The optimizer step that it comes before or is a part of. None after the last."""
    rank: int
    group: str
    operation: str
    dtype: str | None
    bytes: int
    """Of the whole tensor: what a gather puts together, or a scatter cuts up."""
    file: str
    line: int
