"""The facts that a rank records for the rules of training. `diagnosis.training` judges them.

A rank writes only a bounded number of each kind, so a long run costs no more than a short one.
"""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .trace import Line


class EarlyStep(NamedTuple):
    """One of the first optimizer steps."""

    number: int
    line: "Line"
    peers: tuple[int, ...]
    """The ranks that share the step's batch, if DDP or FSDP says so."""
    samples: str
    """A digest of what the model was given since the last step. It is empty if none was seen."""
    loose: dict[str, str]
    """Before the step, a digest of each parameter that nothing has promised to keep equal."""


class Pass(NamedTuple):
    """One whole pass over a sampler, up to the next one or to the return to training."""

    line: "Line"
    source: int
    """Numbers this rank's pairs of a dataset and a model."""
    is_training: bool
    order: str
    """Equal for equal orders. It is empty if the sampler does not shuffle."""
    shards: int
    length: int
    """Of the dataset."""
    padding: int
    """How many samples are repeated to make the shards equal."""
    exchanges: tuple[str, ...] = ()
    """The operations with which the program has sent anything out since. A file is "write"."""
    summed: tuple[float, ...] = ()
    """The elements of the small tensors that it has given to `all_reduce` and `reduce`."""
    printed: tuple[tuple[bool, str], ...] = ()
    """The last lines that it has printed, each with whether the pass was over by then."""
    is_last: bool = False
    """No training has followed."""


class NoGradient(NamedTuple):
    """At the end: an optimizer's parameters that have had no gradient in any of its steps."""

    line: "Line"
    names: tuple[str, ...]
    is_all: bool


class EvalMode(NamedTuple):
    """A step of a model that was trained, was then evaluated, and has stayed in eval mode."""

    line: "Line"
    evaluated_at: "Line"
    module: str
    """One of its modules that behave otherwise in that mode."""


class Overwrite(NamedTuple):
    """The program has opened a file to replace its contents."""

    line: "Line"
    path: str


class Saved(NamedTuple):
    """What the program has given a distributed checkpoint, apart from sharded tensors."""

    line: "Line"
    path: str
    values: dict[str, str]
    """A digest for each key."""
    exact: tuple[str, ...]
    """The keys of counts, positions and generators' states, as against measurements and names."""


Fact = EarlyStep | Pass | NoGradient | EvalMode | Overwrite | Saved
