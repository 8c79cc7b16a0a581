"""What a rank tells of its calls when it is held to NCCL's rules."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .trace import POINT_TO_POINT, Call, GroupKey, Line

Rule = Literal[
    "layout",
    "dtype",
    "reduce-op",
    "operation",
    "recv-size",
    "batch-handle",
    "tags",
    "mixed-batch",
    "first-batch",
    "crosswise",
    "group-order",
    "in-flight",
]
Model = Literal["lazy", "eager"]
"""When a group's communicators are made. An eager group has only one, made with the group."""
Communicator = tuple[GroupKey, frozenset[int | None]]
"""A group, and the pair of ranks whose unbatched transfers it carries, or none for its main one."""


class Issued(NamedTuple):
    """A call that the backend has taken."""

    call: Call
    batch: int | None = None
    """The serial of the first call of its batch, if it is in one."""
    strides: tuple[int, ...] = ()
    """Of the tensor that it hands over or fills, unless that is contiguous."""

    @property
    def entry(self) -> int:
        """Names its place in NCCL's queue, where a batch takes only one."""
        return self.call.serial if self.batch is None else self.batch

    def communicator(self, rank: int, model: Model = "lazy") -> Communicator:
        assert self.call.group is not None
        is_paired = self.call.op in POINT_TO_POINT and self.batch is None and model == "lazy"
        return self.call.group, frozenset((rank, self.call.peer) if is_paired else ())


class Waited(NamedTuple):
    """A wait for the call with this `entry`."""

    entry: int


Event = Issued | Waited


class Witness(NamedTuple):
    """A call or an access that has a part in a breach."""

    rank: int
    what: Call | str
    line: Line
    role: str = ""


@dataclass(frozen=True)
class Breach:
    """One way in which a test would go wrong on NCCL."""

    rule: Rule
    problem: str
    fix: str
    witnesses: tuple[Witness, ...]
    only_if: str = ""
    """When it goes wrong, unless it always does."""
    only_on: Model | Literal["torch 2.15"] | None = None
    """The communicators, or the first release, of which that holds, unless it does of all."""
    elsewhere_if: str = ""
    """When it goes wrong on the other communicators, if it can."""


@dataclass(frozen=True)
class Conduct:
    """A rank's calls and waits in one phase, and the breaches that it saw by itself."""

    events: tuple[Event, ...]
    breaches: tuple[Breach, ...]
