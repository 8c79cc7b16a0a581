"""The state of a test in the state machine. Only `machine.step` makes one state from another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..protocol.orders import When
from .decision import Verdict
from .events import Action, Asked, Examined, Plan
from .results import PhaseResult

Stage = Literal["idle", "running", "examining", "stopping", "abandoning", "over"]
"""How far the current phase has come. The docstring of `machine` explains each stage."""


class Wait(NamedTuple):
    """The ranks that the current stage waits for, and the time until which it waits."""

    ranks: frozenset[int] = frozenset()
    until: float = 0
    limit: float = 0
    """The time limit that a report would name."""
    failed_at: float | None = None
    """The time of this phase's first failure, or of its beginning if a rank had failed before."""
    lost_at: float | None = None
    """The time at which the phase became sure to fail, whatever the busy ranks may report."""


@dataclass
class State:
    """Everything that the state machine knows about one test.

    The fields' values are immutable, so a shallow copy is an independent state.
    """

    plan: Plan
    result: PhaseResult
    """What is known of the phase that is running, or that ran last."""
    stage: Stage = "idle"
    actions: tuple[Action, ...] = ()
    """What the controller must do, now that the last event has been fed in."""
    verdicts: Mapping[When, Verdict] = field(default_factory=dict)
    """The verdict so far on each of pytest's phases."""
    keeps_ranks: bool = False
    """Whether the ranks may serve another test. It is final only in the stage "over"."""
    asked: Asked = Asked("start")  # noqa: RUF009
    """pytest's latest request."""
    wait: Wait = Wait()  # noqa: RUF009
    now: float = 0
    deadline: float | None = None
    """The time by which the test must end. It is None until the ranks have made their group."""
    failed: frozenset[int] = frozenset()
    """The ranks that have failed, were stopped, or were absent from the start.

    A finding fails them all.
    """
    hung_up: frozenset[int] = frozenset()
    """The ranks that have broken their connections."""
    examined: Examined = Examined()  # noqa: RUF009
    """What the traces showed at the end of the latest phase."""
    unmatched_call: PhaseResult | None = None
    """The result of a call phase that has left a call unmatched, which teardown may yet match."""

    @classmethod
    def before(cls, plan: Plan) -> "State":
        """Returns the state of a test that has not begun."""
        return cls(plan, PhaseResult("start", plan.size, absent=plan.absent), failed=plan.absent)

    @property
    def present(self) -> frozenset[int]:
        """The ranks from which more may be heard."""
        return frozenset(range(self.plan.size)) - self.result.absent

    @property
    def is_out_of_step(self) -> bool:
        """Tells whether a rank was absent from the start, or a phase has gone wrong.

        An expected failure counts too, since the ranks' calls may no longer match after it.
        """
        return bool(self.plan.absent) or any(one.causes for one in self.verdicts.values())

    @property
    def has_failed(self) -> bool:
        """Tells whether a phase has gone wrong in a way that the test did not expect."""
        return any(one.causes and one.outcome == "failed" for one in self.verdicts.values())
