"""What a rank tells the controller."""

import os
import signal
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..backends.known_failure import Kind
from .orders import Phase

_WINDOWS_STATUSES = {
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC0000094: "integer division by zero",
    0xC00000FD: "stack overflow",
    0xC0000135: "DLL not found",
    0xC000013A: "Ctrl-C",
    0xC0000374: "heap corruption",
    0xC0000409: "abort or stack buffer overrun",
}

Departure = Literal["died", "froze", "exited", "failed"]
"""How a rank has left its test without failing it. The last two are exits, with 0 or not."""


class Failure(NamedTuple):
    """One exception in one rank."""

    kind: Kind
    message: str
    """Such as "ValueError: no good"."""
    path: str = ""
    lineno: int = 0
    traceback: Any = ""
    """pytest's rendering: text, or a serialized exception chain."""
    expected: str | None = None
    """The reason of the xfail that covers this exception, if one does."""
    subtest: str = ""
    exception: str = ""
    """The name of its class."""
    misuse: str = ""
    """Our own message about a wrong marker or description, which needs no traceback."""
    source: Literal["test", "communication", "lost peer"] = "test"
    """Whether it came out of `torch.distributed`, and there from a broken connection."""
    is_unwinding: bool = False
    """The rank was still in a `finally`, an `__exit__` or a `tearDown` because of it."""
    whole_in: str | None = None
    """The file that has all of a traceback which was cut."""


class RecordedWarning(NamedTuple):
    """A warning, without its class."""

    message: str
    module: str
    category: str
    builtin_base: str
    filename: str
    lineno: int


class InlineValue(NamedTuple):
    """One expecttest assertion, met while accepting."""

    path: str
    lineno: int
    expected: str
    actual: str


class StateChange(NamedTuple):
    """A variable that a `pytest_sessionfinish` hook reads, and that has changed in a rank."""

    hook: str
    """The name of the hook's plugin."""
    place: str
    test: str
    """The test whose own code or fixtures have changed it. Empty if only hooks have."""


class Gathered(NamedTuple):
    """What one rank has that bears on the session's hooks."""

    process: str
    """The same in all reports of one rank."""
    changes: tuple[StateChange, ...]
    """Since it collected, so each report replaces the last."""
    snapshots: dict[str, Any] | None = None
    """syrupy's account of the last test."""
    worker_output: bytes | None = None
    """Its pickled `config.workeroutput`, once its session has ended."""


@dataclass(frozen=True)
class Report:
    """What a rank says of one phase."""

    phase: Phase
    outcome: Literal["passed", "failed", "skipped", "stopped"] = "passed"
    failures: tuple[Failure, ...] = ()
    skip: tuple[str, int, str] | None = None
    unsupported: str | None = None
    """What the backend lacks, if that is why it skipped."""
    xpass: tuple[str, bool] | None = None
    """The reason and strictness of an xfail that this rank's pass did not meet."""
    properties: tuple[tuple[str, object], ...] = ()
    inline_values: tuple[InlineValue, ...] = ()
    warnings: tuple[RecordedWarning, ...] = ()
    gathered: Gathered | None = None
    slow_imports: tuple[str, ...] = ()
    returned: bytes | None = None
    own_parameters: tuple[tuple[str, str], ...] = ()
    """The names and digests of those which differ from the controller's, and could not be sent."""
    notes: tuple[str, ...] = ()
    """What the rank knows that may explain a failure."""
    departure: Departure | None = None
    """It is about to leave, and this is its last report."""
    group_intact: bool = False
    group_calls: int | None = None
    """How many calls the backend has counted on the default group."""
    pid: int = field(default_factory=os.getpid, compare=False)
    will_exit: bool = False
    """Its process now ends as any Python does, and the exit status is part of the result."""


class Exited(NamedTuple):
    """A rank's process has ended. A negative status is a signal; None is unknown."""

    status: int | None
    note: str = ""
    output: str = ""
    """What it wrote, if it ended before it had anything else to tell by."""

    def describe(self) -> str:
        return self._how() + (f". Its output:\n{self.output}" if self.output else "")

    def _how(self) -> str:
        status = self.status
        if status is None:
            return f"was lost: {self.note}"
        if status < 0:
            names = {member.value: member.name for member in signal.Signals}
            return f"was killed by {names.get(-status, f'signal {-status}')}"
        if status >= 0x80000000:
            meaning = _WINDOWS_STATUSES.get(status, "Windows status")
            return f"crashed with 0x{status:08X} ({meaning})"
        return f"exited with code {status}"


class DebuggerOutput(NamedTuple):
    """What a rank's debugger has written, and what it does next."""

    text: str
    then: Literal["prompt", "step", "continue", "quit"]


Message = Report | DebuggerOutput | Exited
