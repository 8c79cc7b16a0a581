"""What goes into the state machine, and what comes out of it."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..diagnosis.findings import Drift, Finding, Harm, Mismatch, Unmatched, Violations
from ..diagnosis.watch import Hold
from ..protocol.orders import Exits, Isolation, Order, Phase, TestKey
from .decision import Expected
from .results import Evidence, RankResult


class Plan(NamedTuple):
    """What is known of a test before it starts."""

    size: int
    timeout: float
    start_timeout: float
    expected: Expected = Expected()
    isolation: Isolation = "process"
    exits: Exits = "crash"
    is_traced: bool = False
    is_diagnosed: bool = False
    """Deadlocks, mismatches and unmatched calls fail the test."""
    refusal_spoils: Literal["nothing", "reuse", "destroying"] = "nothing"
    """A call that the backend refuses can leave NCCL's batch open, so later calls never start."""
    started: frozenset[int] = frozenset()
    """Ranks that were kept from an earlier test."""
    absent: frozenset[int] = frozenset()
    """Ranks that ended with an earlier test."""
    leave_timeout: float | None = None


class Asked(NamedTuple):
    """pytest wants this phase run.

    For kept ranks between tests, "start" only looks whether they are still there, and "leave" has
    them give up the group that they have kept.
    """

    phase: Phase
    next_test: TestKey | None = None


class Tick:
    """Time has passed, and all that the ranks have sent by now has been fed in."""


class Held(NamedTuple):
    """How far the failed ranks hold up the busy ones. None if there is no trace to tell."""

    hold: Hold | None


class Examined(NamedTuple):
    """What the traces and files show once a phase has ended."""

    mismatch: Mismatch | None = None
    violations: Violations | Drift | Harm | None = None
    unmatched: Unmatched | None = None
    has_refusal: bool = False
    has_spoilt_a_group: bool = False
    """A wait has raised on a group that still exists."""
    stacks: Mapping[int, str] = {}
    evidence: Evidence | None = None


class Warned(NamedTuple):
    """The test's filters have turned a warning of the diagnosis into an error."""

    text: str


class Interrupted(NamedTuple):
    """The controller cannot go on. After a first Ctrl-C the ranks may still tear down."""

    gently: bool


Event = Asked | RankResult | Tick | Finding | Held | Examined | Warned | Interrupted
"""A `RankResult` is one report or one exit. A `Finding` is made while the phase runs."""


class Send(NamedTuple):
    """Send these ranks an order."""

    ranks: frozenset[int]
    order: Order


class SendJobs(NamedTuple):
    """Send each rank its job, with so long to make the group."""

    seconds: float


class Kill(NamedTuple):
    """End these ranks' processes."""

    ranks: frozenset[int]


class Note(NamedTuple):
    """Say this of the test in the run's summary."""

    text: str


Action = Send | SendJobs | Kill | Note
