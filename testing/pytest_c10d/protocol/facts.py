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
    """The digests, before the step, of the parameters that nothing has promised to keep equal."""


class Pass(NamedTuple):
    """One whole pass over a sampler.

    The record also covers what follows, until the next pass or the return to training.
    """

    line: "Line"
    source: int
    """A number for the pass's dataset and model, which tells such pairs apart within one rank."""
    is_training: bool
    order: str
    """A text that is equal for equal orders of samples.

    It is empty if the sampler does not shuffle.
    """
    shards: int
    length: int
    """The length of the dataset."""
    padding: int
    """How many samples are repeated to make the shards equal."""
    exchanges: tuple[str, ...] = ()
    """The operations with which the program has since sent anything out.

    Writing a file is "write".
    """
    summed: tuple[float, ...] = ()
    """The elements of the small tensors that the program has given to `all_reduce` and `reduce`."""
    printed: tuple[tuple[bool, str], ...] = ()
    """The last lines that the program has printed, each with whether the pass was over by then."""
    is_last: bool = False
    """Whether no training has followed the pass."""


class NoGradient(NamedTuple):
    """The parameters of an optimizer that, by the end, have had no gradient in any of its steps."""

    line: "Line"
    names: tuple[str, ...]
    is_all: bool


class EvalMode(NamedTuple):
    """A step of a model that was trained, was then evaluated, and has stayed in eval mode."""

    line: "Line"
    evaluated_at: "Line"
    module: str
    """One of the model's modules that behave differently in eval mode."""


class Overwrite(NamedTuple):
    """A file that the program has opened in order to replace its contents."""

    line: "Line"
    path: str


class Saved(NamedTuple):
    """What the program has given a distributed checkpoint, apart from sharded tensors."""

    line: "Line"
    path: str
    values: dict[str, str]
    """A digest of the value under each key."""
    exact: tuple[str, ...]
    """The keys that hold counts, positions or generators' states, and not measurements or names."""


Fact = EarlyStep | Pass | NoGradient | EvalMode | Overwrite | Saved
