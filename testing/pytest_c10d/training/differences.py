"""The ways in which two recordings can differ, as records. `wording` has the words for each."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..protocol.trace import Line

Kind = Literal[
    "no steps",
    "step counts",
    "idle ranks",
    "one side",
    "sharded by hand",
    "shapes",
    "not finite",
    "no gradients",
    "replicas",
    "first weights",
    "weights",
    "factor",
    "own factors",
    "some gradients",
    "all gradients",
    "incomparable",
    "settings",
    "state",
    "update",
]


class Row(NamedTuple):
    """One parameter that differs."""

    name: str
    error: float
    """The norm of the difference, over the reference's norm."""
    ratio: float
    """Its norm over the reference's."""


class Difference(NamedTuple):
    """The first thing in which a run is unlike its reference."""

    kind: Kind
    what: str = ""
    """The particulars, in a few words."""
    rows: Sequence[Row] = ()
    """The worst comes first."""
    tolerance: float | None = None
    factor: float | None = None
    drift: float = 0.0
    """How far apart the weights were before the step, as a share of their norm."""
    step: int = 0
    line: Line | None = None


class Differs(Exception):
    """Ends a comparison."""

    def __init__(self, kind: Kind, what: str = "", **details: object) -> None:
        self.difference = Difference(kind, what, **details)  # type: ignore[arg-type]
