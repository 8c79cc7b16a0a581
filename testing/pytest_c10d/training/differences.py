"""The ways in which two recordings can differ, as records. `wording` puts each into words."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from ..protocol.trace import Line

SIDES = ("this run", "the reference")

Obstacle = Literal[
    "no steps",
    "no world",
    "no reference",
    "no gradients",
    "all noise",
    "sharded by hand",
    "diverged",
    "first weights",
    "samples",
    "incomparable",
    "by the batch",
]
"""A kind of difference that means the runs could not be compared. The program may be right."""
Fault = Literal[
    "twins",
    "repeats",
    "step counts",
    "idle ranks",
    "one side",
    "shapes",
    "not finite",
    "first replicas",
    "replicas",
    "weights",
    "last weights",
    "others",
    "factor",
    "own factors",
    "some gradients",
    "all gradients",
    "settings",
    "state",
    "update",
]
"""A kind of difference that means the program is wrong."""
Kind = Obstacle | Fault


class Row(NamedTuple):
    """One parameter that differs."""

    name: str
    error: float
    """The norm of the difference, over the reference's norm."""
    ratio: float
    """The norm of the run's tensor, over the reference's norm."""


class Difference(NamedTuple):
    """The first thing in which a run is unlike its reference."""

    kind: Kind
    what: str = ""
    """The particulars, in a few words."""
    rows: Sequence[Row] = ()
    """The parameters that differ, with the worst first."""
    tolerance: float | None = None
    factor: float | None = None
    drift: float = 0.0
    """How far apart the weights were before the step, as a share of their norm."""
    step: int = 0
    line: Line | None = None
    note: str = ""

    @property
    def is_a_fault(self) -> bool:
        return self.kind in get_args(Fault)


class Outcome(NamedTuple):
    """The result of a comparison. `difference` is None for a pass."""

    difference: Difference | None
    not_compared: Sequence[str] = ()
    """A phrase for each thing that a pass does not vouch for, with the reason."""


class Differs(Exception):
    """The exception that ends a comparison, and carries the `Difference` that was found."""

    def __init__(self, kind: Kind, what: str = "", **details: object) -> None:
        self.difference = Difference(kind, what, **details)  # type: ignore[arg-type]
