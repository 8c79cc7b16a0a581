"""Where a test stands. Only `machine.step` makes one state from another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..protocol.orders import When
from .decision import Verdict
from .events import Action, Asked, Examined, Plan
from .results import PhaseResult

Stage = Literal["idle", "running", "examining", "stopping", "abandoning", "over"]
"""A phase is running, then its traces are examined, and then ranks that are busy are stopped."""


class Wait(NamedTuple):
    """The ranks that the present stage waits for, and until when."""

    ranks: frozenset[int] = frozenset()
    until: float = 0
    limit: float = 0
    """The time limit that a report would name."""
    failed_at: float | None = None
    lost_at: float | None = None
    """When the phase had failed, whatever the busy ranks might report."""


@dataclass
class State:
    """Its values are immutable, so a shallow copy is a state of its own."""

    plan: Plan
    result: PhaseResult
    """Of the phase that is running, or that ran last."""
    stage: Stage = "idle"
    actions: tuple[Action, ...] = ()
    """What the controller must do, now that the last event has been fed in."""
    verdicts: Mapping[When, Verdict] = field(default_factory=dict)
    keeps_ranks: bool = False
    """Once it is over: whether the ranks may serve another test."""
    asked: Asked = Asked("start")  # noqa: RUF009
    wait: Wait = Wait()  # noqa: RUF009
    now: float = 0
    deadline: float | None = None
    """None until the ranks have made their group."""
    failed: frozenset[int] = frozenset()
    hung_up: frozenset[int] = frozenset()
    """Ranks that have broken their connections."""
    examined: Examined = Examined()  # noqa: RUF009
    unmatched_call: PhaseResult | None = None
    """A call phase that has left a call unmatched, which the teardown may yet match."""

    @classmethod
    def before(cls, plan: Plan) -> "State":
        return cls(plan, PhaseResult("start", plan.size, absent=plan.absent), failed=plan.absent)

    @property
    def present(self) -> frozenset[int]:
        return frozenset(range(self.plan.size)) - self.result.absent

    @property
    def is_out_of_step(self) -> bool:
        """Some phase has gone wrong, whether or not that was expected."""
        return bool(self.plan.absent) or any(one.causes for one in self.verdicts.values())

    @property
    def has_failed(self) -> bool:
        return any(one.causes and one.outcome == "failed" for one in self.verdicts.values())
