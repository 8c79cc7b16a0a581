"""The plain records that the controller and the ranks send each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..diagnosis.records import Finding
from ..known_failure import Kind

When = Literal["setup", "call", "teardown"]
Phase = Literal["start", "join", "setup", "call", "teardown", "leave"]
"""pytest's three phases, after starting the process and making the group, and before undoing it."""

TestKey = tuple[str, str]
"""A test's file, relative to the root folder, and its node id."""


@dataclass(frozen=True)
class Invocation:
    """How to repeat the controller's pytest run in another process."""

    args: tuple[str, ...]
    sys_path: tuple[str, ...]
    plugins: tuple[str, ...]
    seed: int
    options: dict[str, Any]
    """Options whose values the controller chose as it started."""
    xdist_input: dict[str, Any] | None
    shared_root: Path
    """Where this host's ranks keep what they share."""
    under_torchrun: bool = False


@dataclass(frozen=True)
class Portrait:
    """What a test is besides its id, as digests that other processes can compare."""

    marks: str
    """Its backend, its size and the marks on its parameters."""
    values: str = ""
    """Its parameters. With the marks, this tells it from the function's other tests."""
    family: str = ""
    """All of the function's tests, in any order."""


@dataclass(frozen=True)
class Job:
    """Tells a rank to join a test's world."""

    test: TestKey
    rank: int
    size: int
    seed: int
    timeout: float
    seconds: float
    world_name: str
    """Names the test's store and its shared folder."""
    trace: bool
    env: dict[str, str]
    device: int | None = None
    store_address: tuple[str, int] | None = None
    """Of a TCP store to meet in, where a file will not do."""
    hosts: int = 1
    portrait: Portrait | None = None


@dataclass(frozen=True)
class Step:
    """Tells a rank to run the next phase, within `seconds`."""

    phase: When
    seconds: float
    next_test: TestKey | None = None
    """Teardown keeps the fixtures that this test shares."""


@dataclass(frozen=True)
class Leave:
    """Tells a rank to destroy its groups, and perhaps to end."""

    seconds: float
    exit: bool
    destroy: bool = True
    is_failed: bool = False
    """The test has failed already, so nothing more is waited for or looked into."""


@dataclass(frozen=True)
class HangUp:
    """Tells a rank that has failed to break its connections, which frees those who wait for it."""


@dataclass(frozen=True)
class Stop:
    """Tells a busy rank to report its phase as stopped, and to get ready for teardown."""


Order = Job | Step | Leave | HangUp | Stop


@dataclass(frozen=True)
class Failure:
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
    source: Literal["test", "communication", "lost peer"] = "test"
    """Whether it came out of `torch.distributed`, and there from a broken connection."""
    is_unwinding: bool = False
    """The rank was still in a `finally`, an `__exit__` or a `tearDown` because of it."""
    whole_in: str | None = None
    """The file that has all of a traceback which was cut."""


@dataclass(frozen=True)
class RecordedWarning:
    message: str
    module: str
    category: str
    builtin_base: str
    filename: str
    lineno: int


@dataclass(frozen=True)
class Expectation:
    """One expecttest assertion, met while accepting."""

    path: str
    lineno: int
    expected: str
    actual: str


@dataclass(frozen=True)
class Report:
    """What a rank says of one phase."""

    phase: Phase
    outcome: Literal["passed", "failed", "skipped", "stopped"] = "passed"
    failures: tuple[Failure, ...] = ()
    skip: tuple[str, int, str] | None = None
    xpass: tuple[str, bool] | None = None
    """The reason and strictness of an xfail that this rank's pass did not meet."""
    properties: tuple[tuple[str, object], ...] = ()
    expectations: tuple[Expectation, ...] = ()
    warnings: tuple[RecordedWarning, ...] = ()
    imported: tuple[str, ...] = ()
    group_intact: bool = False
    group_calls: int | None = None
    """How many calls the backend has counted on the default group."""
    will_exit: bool = False
    """Its process now ends as any Python does, and the exit status is part of the result."""


@dataclass(frozen=True)
class Exited:
    """A rank's process has ended. A negative status is a signal; None is unknown."""

    status: int | None
    note: str = ""


@dataclass(frozen=True)
class RankResult:
    """All that is known of one rank in one phase. With no report and no exit, it was busy."""

    rank: int
    report: Report | None = None
    exited: Exited | None = None
    stack: str = ""
    stopped: Literal["", "busy", "waiting"] = ""
    """What it was when the controller gave up on it. It is `waiting` only for a failed rank."""
    after_hang_up: bool = False
    """Connections had been broken on purpose, which explains any error of communication."""


@dataclass(frozen=True)
class PhaseResult:
    phase: Phase
    size: int
    ranks: tuple[RankResult, ...]
    """In the order in which they became known."""
    expired: float | None = None
    """The limit that passed, in seconds, if one did."""
    finding: Finding | None = None
    notes: tuple[str, ...] = field(default=())
    absent: frozenset[int] = frozenset()
    """Ranks that take no part, having ended earlier."""
    follows_failure: bool = False
    """An earlier phase has failed, which explains lost peers and waits in this one."""


@dataclass(frozen=True)
class TemplateReady:
    hazard: str | None
    """Why forking the template is unsafe, if it is."""


@dataclass(frozen=True)
class Fork:
    """Asks the template for a rank. The descriptor of the rank's channel follows."""

    stem: Path


@dataclass(frozen=True)
class Kill:
    stem: Path


@dataclass(frozen=True)
class Import:
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Finish:
    """Tells the template to end its pytest session."""


@dataclass(frozen=True)
class Reaped:
    stem: Path
    status: int
