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
"""How a rank has left its test without failing it.

It "died" or "froze" on purpose, or its process "exited" with 0 or "failed" with another status.
"""


class Failure(NamedTuple):
    """One exception in one rank."""

    kind: Kind
    message: str
    """The exception's class and text, such as "ValueError: no good"."""
    path: str = ""
    lineno: int = 0
    traceback: str | dict[str, Any] = ""
    """The traceback as pytest renders it: text, or a serialized exception chain."""
    expected: str | None = None
    """The reason of the xfail mark that covers this exception, or None if no mark does."""
    subtest: str = ""
    exception: str = ""
    """The name of the exception's class."""
    misuse: str = ""
    """This plugin's own message about a wrong marker or description, which needs no traceback."""
    source: Literal["test", "communication", "lost peer"] = "test"
    """Where the exception came from.

    "communication" is from `torch.distributed`, and "lost peer" is from a broken connection there.
    """
    is_unwinding: bool = False
    """Whether the exception still had the rank in a `finally`, an `__exit__` or a `tearDown`."""
    whole_in: str | None = None
    """The file that has the whole traceback, if the traceback was cut."""


class RecordedWarning(NamedTuple):
    """A warning that a rank has recorded, with names in place of its class."""

    message: str
    module: str
    category: str
    builtin_base: str
    filename: str
    lineno: int


class InlineValue(NamedTuple):
    """One expecttest assertion that a rank has met while expecttest accepts new values."""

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
    """The test whose own code or fixtures have changed the variable.

    It is empty if only hooks have.
    """


class Gathered(NamedTuple):
    """What one rank reports about the state that the session's last hooks read."""

    process: str
    """An id that is the same in all reports of one rank."""
    changes: tuple[StateChange, ...]
    """All changes since the rank collected its tests, so each report replaces the one before."""
    snapshots: dict[str, Any] | None = None
    """syrupy's record of the last test's snapshots."""
    worker_output: bytes | None = None
    """The rank's pickled `config.workeroutput`, once its session has ended."""


@dataclass(frozen=True)
class Report:
    """What a rank says of one phase."""

    phase: Phase
    outcome: Literal["passed", "failed", "skipped", "stopped"] = "passed"
    failures: tuple[Failure, ...] = ()
    skip: tuple[str, int, str] | None = None
    unsupported: str | None = None
    """What the backend lacks, if that is why the rank skipped."""
    xpass: tuple[str, bool] | None = None
    """The reason and strictness of an xfail mark, if the rank has passed despite that mark."""
    properties: tuple[tuple[str, object], ...] = ()
    inline_values: tuple[InlineValue, ...] = ()
    warnings: tuple[RecordedWarning, ...] = ()
    gathered: Gathered | None = None
    slow_imports: tuple[str, ...] = ()
    returned: bytes | None = None
    own_parameters: tuple[tuple[str, str], ...] = ()
    """The names and digests of parameters that differ from the controller's, and could not be sent.
    """
    notes: tuple[str, ...] = ()
    """What the rank knows that may explain a failure."""
    departure: Departure | None = None
    """How the rank is about to leave the test, if it is. This report is then its last."""
    group_intact: bool = False
    group_calls: int | None = None
    """How many calls the backend has counted on the default group."""
    pid: int = field(default_factory=os.getpid, compare=False)
    will_exit: bool = False
    """Whether the rank's process now exits normally. Its exit status is then part of the result."""


class Exited(NamedTuple):
    """The end of a rank's process. A negative status is a signal, and None is an unknown status."""

    status: int | None
    note: str = ""
    output: str = ""
    """What the process wrote, if it ended before its first report."""

    def describe(self) -> str:
        """Returns how the process ended, as words that follow its name: "exited with code 1"."""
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
    """What a rank's debugger has written, and what the debugger does next."""

    text: str
    then: Literal["prompt", "step", "continue", "quit"]


Message = Report | DebuggerOutput | Exited
