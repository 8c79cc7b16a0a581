"""What the controller tells a rank."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from .rules import Rule
from .variation import Shake

Environment = tuple[tuple[str, str | None], ...]
"""Changes to the variables. None removes one."""
Isolation = Literal["process", "group", "none"]
Exits = Literal["crash", "zero passes", "left to the test"]
"""What it means if a rank's process exits during the test's call."""
XDIST_VARIABLES = {
    "PYTEST_XDIST_WORKER": "workerid",
    "PYTEST_XDIST_WORKER_COUNT": "workercount",
    "PYTEST_XDIST_TESTRUNUID": "testrunuid",
}
"""Those of a worker of xdist, each with the key of its value in the worker's input."""
When = Literal["setup", "call", "teardown"]
Phase = Literal["start", "join", "setup", "call", "teardown", "leave"]
"""pytest's three phases, after starting the process and making the group, and before undoing it."""

TestKey = tuple[str, str]
"""A test's file, relative to the root folder, and its node id."""


class Invocation(NamedTuple):
    """How to repeat the controller's pytest run in another process."""

    args: tuple[str, ...]
    sys_path: tuple[str, ...]
    plugins: tuple[str, ...]
    seed: int
    options: tuple[tuple[str, Any], ...]
    """Options whose values the controller chose as it started."""
    xdist_input: dict[str, Any] | None
    """Ranks look like a worker of xdist, so that a hook which is guarded for xdist acts once."""
    shared_root: Path
    """Where this host's ranks keep what they share."""
    environment: Environment | None = None
    """Set for a `BareSession`."""
    load_seed: int = 0
    """This interpreter's own, for its hashes and for what modules draw as they load."""
    only_imports: tuple[str, ...] | None = None
    """As in a `BareSession`."""

    @property
    def xdist_variables(self) -> dict[str, str]:
        worker = self.xdist_input
        return {name: str(worker[key]) for name, key in XDIST_VARIABLES.items()} if worker else {}


class BareSession(NamedTuple):
    """A pytest run with no conftest, plugins or filters, to make in place of the controller's."""

    args: tuple[str, ...]
    sys_path: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    environment: Environment
    only_imports: tuple[str, ...] | None = None
    """If set, the template imports these and collects nothing. Each rank collects its own file."""


class Startup(NamedTuple):
    """How a process must be started to run a test. Each has a template of its own."""

    env: Environment = ()
    session: BareSession | None = None
    preloads_packages: bool = True
    """False if a package that the template would preload reads one of the test's variables."""
    spawns: bool = False
    """Each rank is a new interpreter, and there is no template."""


class Seat(NamedTuple):
    """What sets one rank's process apart from the others of its test."""

    number: int = 0
    """Picks its seeds."""
    env: Environment = ()
    """All of the test's variables. Only a spawned rank has them from its start."""
    shift: int = 0
    """Above 0, it gets other seeds than its number would give."""


class Debugging(NamedTuple):
    """What a rank's debugger may do."""

    obstacle: str | None
    """Why the user cannot be reached, if they cannot."""
    at_start: bool = False
    after_failure: bool = False


class Job(NamedTuple):
    """Tells a rank to join a test's world."""

    body: Any
    """A `marks.body.Body`, which gives the rank its test."""
    size: int
    seed: int
    """Of this launch. A rank adds its number."""
    timeout: float
    trace: bool
    rules: frozenset[Rule]
    debugging: Debugging
    rank: int = 0
    seconds: float = 0
    """For making the group."""
    world_name: str = ""
    """Names the test's store and its shared folder."""
    env: Environment = ()
    device: int | None = None
    store_address: tuple[str, int] | None = None
    """Of a TCP store to meet in, where a file will not do."""
    hosts: int = 1
    agent_port: int | None = None
    """The MASTER_PORT that it is given, if it gets torchrun's variables."""
    devices_wanted: int = 0
    """How many devices the test needs, if only the rank can count them."""
    devices_are_required: bool = False
    has_group: bool = False
    """It has kept its group, and reports joining as a part of its setup."""
    shake: Shake | None = None


class MeetEarly(NamedTuple):
    """Tells a spare to make the group of the job that it is likely to get. It reports nothing."""

    job: Job


class RunPhase(NamedTuple):
    """Tells a rank to run the next phase, within `seconds`."""

    phase: When
    seconds: float
    next_test: TestKey | None = None
    """The test that comes next. Teardown keeps the fixtures that it shares."""
    is_whole: bool = False
    """Of a call: the rank sets up first. If the test is bare and passes, that is the end of it."""


class Leave(NamedTuple):
    """Tells a rank to destroy its groups, and perhaps to end."""

    seconds: float
    exit: bool
    destroy: bool = True
    is_failed: bool = False
    """The test has failed already, so nothing more is waited for or looked into."""


class HangUp:
    """Tells a rank that has failed to break its connections, which frees those who wait for it."""


class Stop:
    """Tells a busy rank to report its phase as stopped, and to get ready for teardown."""


class Extend(NamedTuple):
    """Tells a rank what is left of its phase's time, after a pause for a debugger."""

    seconds: float


class PostMortem(NamedTuple):
    """Tells a rank to open the debugger on the failure with this message, or where it stopped."""

    message: str | None


class DebuggerInput(NamedTuple):
    """A line for a rank's debugger."""

    line: str


Urgent = HangUp | Stop | Extend
"""These are heard even while the rank is busy."""
Order = Job | MeetEarly | RunPhase | Leave | PostMortem | DebuggerInput | Urgent
