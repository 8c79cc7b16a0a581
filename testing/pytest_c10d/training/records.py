"""What a rank is told to record, and the records that it pickles into its log."""

from fractions import Fraction
from typing import Literal, NamedTuple

from ..protocol.trace import Line
from ..tracing.training.seen import Seen


class Terms(NamedTuple):
    """The changes to a launch that make it comparable with a launch of another size."""

    shares_seeds: bool = False
    """Whether all ranks of the launch start from the same seeds."""
    batch_factor: Fraction = Fraction(1)
    """The factor by which the batch size of each loader is multiplied."""
    rate_factor: float = 1
    """The factor by which each learning rate is multiplied."""
    orders_from: str | None = None
    """The folder of the recording whose shuffles this launch's samplers repeat."""


class Request(NamedTuple):
    """The order that tells the ranks of a launch to record their training."""

    folder: str
    seed: int
    """The seed that the ranks start from if the terms say that they share seeds."""
    steps: int | None = None
    """The number of steps after which the program is stopped. None lets it run to its end."""
    terms: Terms | None = None
    """The changes for a comparison, or None if the program runs unchanged."""


class Placement(NamedTuple):
    """What a DTensor does along one dimension of its mesh."""

    kind: Literal["replicate", "shard", "partial"]
    ranks: int
    """The number of ranks along that dimension of the mesh."""
    dim: int = 0
    split_factor: int = 1
    """The number of parts into which the tensor was cut before each part was sharded."""
    reduce_op: str = ""


class Piece(NamedTuple):
    """What one rank has of a tensor."""

    file: str
    """The path of the piece's bytes. Its name is their digest, so equal pieces share a file."""
    dtype: str
    shape: tuple[int, ...]
    whole_shape: tuple[int, ...]
    placements: tuple[Placement, ...] = ()
    coordinate: tuple[int, ...] = ()
    start: int | None = None
    """Under FSDP1, the index at which the piece begins in the flattened whole tensor."""


class ParameterUpdate(NamedTuple):
    """What one step did to one parameter on one rank."""

    rank: int
    model: int
    names: tuple[str, ...]
    """The parameter's names. A tied parameter has several."""
    stage: int | None
    position: int
    replicated_on: tuple[int, ...]
    """The ranks on which DDP keeps the parameter equal."""
    data_dims: int
    """How many of the mesh's first dimensions are FSDP's, along which ranks get different data."""
    line: Line
    before: Piece
    gradient: Piece | None
    after: Piece
    state: dict[str, Piece] | None
    """The optimizer's state, or None if another rank's optimizer has it, as under ZeRO."""
    settings: dict[str, object] | None
    """The optimizer's settings, or None if another rank's optimizer has the parameter."""


class Update(NamedTuple):
    """One call of an optimizer's `step` on one rank."""

    parameters: tuple[ParameterUpdate, ...]
    joins: int
    """How often the rank has entered or left a `Join`. The count is odd inside one."""
    precisions: frozenset[str]
    """The dtypes that the rank has computed in so far."""
    obstacles: tuple[str, ...]
    """What would keep a run of another size from having the same gradients."""
    seen: Seen
    """The samples that the model was given since the last update."""
    others: dict[str, Piece | None]
    """The tensors that no optimizer has, as the step began. None stands for one too large."""
    world_size: int
    """The size of the default group, or 0 if there is no such group."""
    base_rate: float | None
    """The learning rate that the optimizer was made with."""


class Ending(NamedTuple):
    """The weights and the other state that one rank has as its program ends."""

    weights: dict[tuple[int, int | None, int], Piece]
    """The parameters of the last step, by their model, stage and position."""
    others: dict[str, Piece | None]


Change = Literal["dropout", "draws", "batch norm", "loss scale", "order", "loader", "no seed"]
"""A kind of change that a rank has made to its program.

The last two say only what could be changed: the program uses a loader, or has set no seed.
"""


class RecordedCall(NamedTuple):
    """One distributed call of one rank, as `Recording.calls` lists it."""

    step: int | None
    """The optimizer step that the call comes before or is a part of, counted from 1.

    It is `None` for a call after the last step.
    """
    rank: int
    """The global rank that made the call."""
    group: str
    """The call's group: `default`, the name of its mesh dimension, or its members, as in `[0-1]`.
    """
    operation: str
    """The name of the operation, such as `all_reduce`."""
    dtype: str | None
    """The name of the tensors' dtype, such as `float32`, or `None` for a call without tensors."""
    bytes: int
    """The bytes of the whole tensor: what a gather puts together, or a scatter cuts up."""
    file: str
    """The path of the source file from which the call was made."""
    line: int
    """The number of the line in `file` from which the call was made."""
