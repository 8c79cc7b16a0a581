"""The plan and the events that go into the state machine, and the actions that come out of it."""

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
    """Whether deadlocks, mismatches and unmatched calls fail the test."""
    refusal_spoils: Literal["nothing", "reuse", "destroying"] = "nothing"
    """What becomes unsafe once the backend has refused a call.

    A refused call can leave NCCL's batch open, so that later calls never start. With "reuse" the
    ranks are then not kept, and with "destroying" they do not destroy their group either.
    """
    started: frozenset[int] = frozenset()
    """The ranks that were kept from an earlier test."""
    absent: frozenset[int] = frozenset()
    """The ranks that ended with an earlier test."""
    leave_timeout: float | None = None


class Asked(NamedTuple):
    """The event that pytest wants a phase to be run.

    For kept ranks between tests, "start" only checks that they are still there, and "leave" has
    them give up the group that they have kept.
    """

    phase: Phase
    next_test: TestKey | None = None


class Tick:
    """The event that time has passed, and that all the ranks' messages so far have been fed in."""


class Held(NamedTuple):
    """The event that says how far the failed ranks hold up the busy ranks."""

    hold: Hold | None
    """The answer of `Watch.hold`, or None if there is no trace to tell by."""


class Examined(NamedTuple):
    """The event that brings what the traces and the ranks' files show once a phase has ended."""

    mismatch: Mismatch | None = None
    violations: Violations | Drift | Harm | None = None
    unmatched: Unmatched | None = None
    has_refusal: bool = False
    """Whether the backend has refused a call, by raising as the call was issued."""
    has_spoilt_a_group: bool = False
    """Whether a wait has raised on a group that still exists."""
    stacks: Mapping[int, str] = {}
    evidence: Evidence | None = None


class Warned(NamedTuple):
    """The event that the test's filters have turned a warning of the diagnosis into an error."""

    text: str


class Interrupted(NamedTuple):
    """The event that the controller cannot go on with the test."""

    gently: bool
    """Whether the ranks may still tear down, as they may after a first Ctrl-C."""


Event = Asked | RankResult | Tick | Finding | Held | Examined | Warned | Interrupted
"""An input of the machine.

A `RankResult` is one report or one exit, and a `Finding` is made while the phase runs.
"""


class Send(NamedTuple):
    """The action of sending an order to some ranks."""

    ranks: frozenset[int]
    order: Order


class SendJobs(NamedTuple):
    """The action of sending each rank its job, with `seconds` in which to make the group."""

    seconds: float


class Kill(NamedTuple):
    """The action of ending some ranks' processes."""

    ranks: frozenset[int]


class Note(NamedTuple):
    """The action of adding a line about the test to the run's summary."""

    text: str


Action = Send | SendJobs | Kill | Note
