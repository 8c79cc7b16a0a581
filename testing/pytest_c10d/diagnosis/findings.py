"""What the diagnosis finds, as records. `wording.describe` turns one into a report."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..protocol.rules import Rule
from ..protocol.trace import GroupKey, Line, Status, TracedCall, Violation


class History(NamedTuple):
    """What each rank had done when a finding was made."""

    last_calls: Sequence[Sequence[TracedCall]] = ()
    forward_lines: Sequence[frozenset[Line]] = ()
    """The lines at which DDP has broadcast its buffers."""


class Mismatch(NamedTuple):
    """Calls that disagree: of one collective, of one `new_group`, or a send and its receive."""

    aspect: str
    """The field of `TracedCall` on which they disagree."""
    calls: Mapping[int, TracedCall]
    is_between_threads: bool = False
    """One thread's call has met another's, on a group that some rank uses from both."""
    history: History = History()


class OpenCall(NamedTuple):
    """One rank's call that its peers have not matched."""

    rank: int
    call: TracedCall | None
    """None for a collective issued from C++."""
    group: GroupKey
    waits_for: tuple[int, ...]
    proven: bool = False
    """No backend could finish the call. Otherwise one that buffers might still be at it."""
    clash: tuple[str, str] | None = None
    """Its operation and its peers', where the backend shows different ones in the same place."""
    other_tag: TracedCall | None = None
    """The peer's open transfer that would be this one's other half, but for its tag."""


class Deadlock(NamedTuple):
    """Every rank has finished, or waits in a call that cannot end."""

    stuck: Sequence[OpenCall]
    statuses: Sequence[Status]
    mismatch: Mismatch | None
    history: History


class Unmatched(NamedTuple):
    """Every rank has finished, and these calls are still open."""

    calls: Sequence[OpenCall]
    history: History


class Violations(NamedTuple):
    """The ways in which the ranks have broken NCCL's rules."""

    violations: Sequence[Violation]


class Drift(NamedTuple):
    """After an optimizer's step, parameters that were promised to be equal are not."""

    step: int
    line: Line
    alike: Mapping[str, Sequence[Sequence[int]]]
    """For each parameter that differs, the ranks that have each of its values."""
    idle: Sequence[int] = ()
    """The ranks that have replicas, and never took the step."""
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
    """No correct program does this, so it fails the run. Otherwise it is a warning."""


Finding = Deadlock | Mismatch | Unmatched | Violations | Drift | Harm
