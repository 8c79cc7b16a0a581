"""The records of what the diagnosis finds. `wording.describe` turns a finding into a report."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..protocol.rules import Rule
from ..protocol.trace import GroupKey, Line, Status, TracedCall, Violation


class History(NamedTuple):
    """What each rank had done when a finding was made."""

    last_calls: Sequence[Sequence[TracedCall]] = ()
    forward_lines: Sequence[frozenset[Line]] = ()
    """For each rank, the lines at which DDP has broadcast its buffers."""


class Mismatch(NamedTuple):
    """Calls that should match and do not: of a collective, of a `new_group`, or of a transfer."""

    aspect: str
    """The field of `TracedCall` on which the calls disagree."""
    calls: Mapping[int, TracedCall]
    is_between_threads: bool = False
    """Whether calls of different threads have met, on a group that a rank uses from two threads."""
    history: History = History()


class OpenCall(NamedTuple):
    """One rank's call that its peers have not matched."""

    rank: int
    call: TracedCall | None
    """The call, or None for a collective that was issued from C++."""
    group: GroupKey
    waits_for: tuple[int, ...]
    proven: bool = False
    """Whether no backend could finish the call.

    If not, a backend that buffers may yet finish it.
    """
    clash: tuple[str, str] | None = None
    """This rank's operation and its peers', if the backend shows different ones at one position."""
    other_tag: TracedCall | None = None
    """The peer's open transfer that would be this call's other half, if their tags were equal."""


class Deadlock(NamedTuple):
    """The finding that every rank has finished, or waits in a call that cannot end."""

    stuck: Sequence[OpenCall]
    statuses: Sequence[Status]
    mismatch: Mismatch | None
    history: History


class Unmatched(NamedTuple):
    """The finding that some calls are still open, though every rank has finished."""

    calls: Sequence[OpenCall]
    history: History


class Violations(NamedTuple):
    """The ways in which the ranks have broken NCCL's rules."""

    violations: Sequence[Violation]


class Drift(NamedTuple):
    """The finding that parameters which should be equal on several ranks differ after a step."""

    step: int
    line: Line
    alike: Mapping[str, Sequence[Sequence[int]]]
    """For each parameter that differs, the ranks grouped by the value that they have."""
    idle: Sequence[int] = ()
    """The ranks that have replicas of the parameters, and never took the optimizer's step."""
    is_after_a_join: bool = False
    is_unsynced: bool = False


class Harm(NamedTuple):
    """One way in which a program that raises nothing gets a worse model, or a wrong score."""

    rule: Rule
    problem: str
    cost: str
    fix: str
    line: Line
    is_certain: bool = False
    """Whether no correct program does this. A certain harm fails the run, and any other warns."""


Finding = Deadlock | Mismatch | Unmatched | Violations | Drift | Harm
