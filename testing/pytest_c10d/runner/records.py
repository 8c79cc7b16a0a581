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
    outcome: Literal["passed", "failed", "skipped"] = "passed"
    failures: tuple[Failure, ...] = ()
    skip: tuple[str, int, str] | None = None
    xpass: tuple[str, bool] | None = None
    """The reason and strictness of an xfail that this rank's pass did not meet."""
    properties: tuple[tuple[str, object], ...] = ()
    expectations: tuple[Expectation, ...] = ()
    warnings: tuple[RecordedWarning, ...] = ()
    imported: tuple[str, ...] = ()
    group_intact: bool = False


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
    late: bool = False
    """It came after the runner had begun to stop the test, so that may be its cause."""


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
class Reaped:
    stem: Path
    status: int
