"""What the controller tells a rank."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from .rules import Rule
from .variation import Shake

Environment = tuple[tuple[str, str | None], ...]
"""Changes to the variables. None removes one."""
Isolation = Literal["process", "group", "none"]
Exits = Literal["crash", "left to the test"]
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


class Selection(NamedTuple):
    """The part of the tests that a rank collects."""

    files: tuple[str, ...] | None
    """Relative to the root folder. With None they are those of the controller's run."""
    names: dict[tuple[str, str], set[str]] | None = None
    """By module or class, the attributes to make tests of, if not all."""
    case: tuple[str, Any] | None = None
    """The name of the one parametrized test to make, and its `marks.fingerprints.Fingerprint`."""


class BareSession(NamedTuple):
    """A pytest run with no conftest, plugins or filters, to make in place of the controller's."""

    args: tuple[str, ...]
    sys_path: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]


class Seat(NamedTuple):
    """How one rank's process is started."""

    number: int = 0
    """Picks its seeds."""
    kind: Literal["kept", "fresh", "script"] = "kept"
    env: Environment = ()
    """The rank has these before it loads any of the user's code."""
    early: Environment = ()
    """A server needs these before it imports torch and the preloaded packages."""
    session: BareSession | None = None
    only: Selection = Selection(None)


class Invocation(NamedTuple):
    """A rank's first message: how to repeat the controller's pytest run."""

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
    seat: Seat = Seat()
    stem: Path = Path()
    """Of the rank's files."""
    load_seed: int = 0
    """This rank's own, for what modules draw as they load."""

    @property
    def xdist_variables(self) -> dict[str, str]:
        worker = self.xdist_input
        return {name: str(worker[key]) for name, key in XDIST_VARIABLES.items()} if worker else {}


class Program(NamedTuple):
    """What a script's interpreter is to run, and what it is given."""

    argv: tuple[str, ...]
    folder: str
    recording: Any = None
    """A `training.records.Request`, if it is to record its training."""
    setup: tuple[tuple[str, ...], bytes] | None = None
    """A `sys.path`, and the backend's pickled `setup` that is to be found on it."""


class Debugging(NamedTuple):
    """What a rank's debugger may do."""

    obstacle: str | None
    """Why the user cannot be reached, if they cannot."""
    at_start: bool = False
    after_failure: bool = False


class Job(NamedTuple):
    """Tells a rank to join a test's world."""

    body: Any
    """A `marks.body.Body`, which gives the rank its test, or a script's `Program`."""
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
    shake: Shake | None = None


class RunPhase(NamedTuple):
    """Tells a rank to run the next phase, within `seconds`."""

    phase: When
    seconds: float
    next_test: TestKey | None = None
    """The test that comes next. Teardown keeps the fixtures that it shares."""


class Leave(NamedTuple):
    """Tells a rank to destroy its groups, and perhaps to end."""

    seconds: float
    exit: bool
    destroy: bool = True


class HangUp:
    """Tells a rank that has failed to break its connections, which frees those who wait for it."""


class Stop:
    """Tells a busy rank to report its phase as stopped, and to get ready for teardown."""


class Signal(NamedTuple):
    """Sends a script and its children a signal, as torchrun does to end them."""

    number: int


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
Order = Job | RunPhase | Leave | Signal | PostMortem | DebuggerInput | Urgent
