"""What a rank is told to record, and what it writes. Its log is a stream of pickled records."""

from fractions import Fraction
from typing import Literal, NamedTuple

from ..protocol.trace import Line
from ..tracing.training.seen import Seen


class Terms(NamedTuple):
    """What is changed in a launch, so that it can be compared with one of another size."""

    shares_seeds: bool = False
    """All its ranks start from the same seeds."""
    batch_factor: Fraction = Fraction(1)
    rate_factor: float = 1
    orders_from: str | None = None
    """The folder of the recording whose shuffles its samplers repeat."""


class Request(NamedTuple):
    """Tells a launch's ranks to record."""

    folder: str
    seed: int
    """For ranks that are to share one."""
    steps: int | None = None
    terms: Terms | None = None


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
    start: int | None = None
    """Under FSDP1, where it begins in the flattened whole."""


class ParameterUpdate(NamedTuple):
    """What one step did to one parameter on one rank."""

    rank: int
    model: int
    names: tuple[str, ...]
    stage: int | None
    position: int
    replicated_on: tuple[int, ...]
    data_dims: int
    """How many of its mesh's first dimensions are FSDP's, along which ranks get other data."""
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
    seen: Seen
    others: dict[str, Piece | None]
    """The state that no optimizer has, as the step began. None stands for what is too large."""
    world_size: int
    """That of the default group, or 0 if there is none."""
    base_rate: float | None
    """The rate that the optimizer was made with."""


class Ending(NamedTuple):
    """What one rank has as its program ends."""

    weights: dict[tuple[int, int | None, int], Piece]
    """By the model, stage and position of each parameter of the last step."""
    others: dict[str, Piece | None]


Change = Literal["dropout", "draws", "batch norm", "loss scale", "order", "loader", "no seed"]
"""What a rank has changed in its program. The last two say only what could be changed."""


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
