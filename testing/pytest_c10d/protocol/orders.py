"""What the controller tells a rank."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .rules import Rule
from .variation import Shake

if TYPE_CHECKING:
    from ..marks.fingerprints import Fingerprint
    from ..training.records import Request

Environment = tuple[tuple[str, str | None], ...]
"""Changes to environment variables, as names and values. The value None removes a variable."""
Isolation = Literal["process", "group", "none"]
Exits = Literal["crash", "left to the test"]
"""What it means if a rank's process exits during the test's call."""
XDIST_VARIABLES = {
    "PYTEST_XDIST_WORKER": "workerid",
    "PYTEST_XDIST_WORKER_COUNT": "workercount",
    "PYTEST_XDIST_TESTRUNUID": "testrunuid",
}
"""The environment variables of an xdist worker, each with its key in the worker's input."""
When = Literal["setup", "call", "teardown"]
Phase = Literal["start", "join", "setup", "call", "teardown", "leave"]
"""A phase of a test.

Before pytest's three, a rank starts and joins its group. Afterwards it leaves.
"""

TestKey = tuple[str, str]
"""A test's file, relative to the root folder, and its node id."""


class Selection(NamedTuple):
    """The part of the tests that a rank collects."""

    files: tuple[str, ...] | None
    """The test files, relative to the root folder. None means those of the controller's run."""
    names: dict[tuple[str, str], set[str]] | None = None
    """For each module or class, the attributes to make tests of. None means all of them."""
    case: tuple[str, "Fingerprint"] | None = None
    """The name of a parametrized test, and the fingerprint of the only case of it to make."""


class BareSession(NamedTuple):
    """A pytest run with no conftest, plugins or filters.

    A rank makes this run in place of repeating the controller's.
    """

    args: tuple[str, ...]
    sys_path: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]


class Seat(NamedTuple):
    """How one rank's process is started."""

    number: int = 0
    """The number from which the rank's seeds are derived."""
    kind: Literal["kept", "fresh", "script"] = "kept"
    env: Environment = ()
    """The environment variables that the rank gets before it loads any of the user's code."""
    early: Environment = ()
    """The variables that a fork server needs before it imports torch and the preloaded packages."""
    session: BareSession | None = None
    only: Selection = Selection(None)


class Invocation(NamedTuple):
    """A rank's first message, which says how to repeat the controller's pytest run."""

    args: tuple[str, ...]
    sys_path: tuple[str, ...]
    plugins: tuple[str, ...]
    seed: int
    options: tuple[tuple[str, Any], ...]
    """Options whose values the controller chose as it started."""
    xdist_input: dict[str, Any] | None
    """The input that makes a rank look like a worker of xdist.

    A hook that is guarded for xdist then acts only once.
    """
    shared_root: Path
    """The folder in which this host's ranks keep what they share."""
    seat: Seat = Seat()
    stem: Path = Path()
    """The path, without a suffix, of the rank's files."""
    load_seed: int = 0
    """This rank's own seed for the random numbers that modules draw as they are imported."""

    @property
    def xdist_variables(self) -> dict[str, str]:
        worker = self.xdist_input
        return {name: str(worker[key]) for name, key in XDIST_VARIABLES.items()} if worker else {}


class Program(NamedTuple):
    """What a script's interpreter is to run, and what it is given."""

    argv: tuple[str, ...]
    folder: str
    recording: "Request | None" = None
    """What to record of the script's training, or None to record nothing."""
    setup: tuple[tuple[str, ...], bytes] | None = None
    """A `sys.path`, and the backend's pickled `setup` that is to be found on it."""


class Debugging(NamedTuple):
    """What a rank's debugger may do."""

    obstacle: str | None
    """Why the debugger cannot reach the user, or None if it can."""
    at_start: bool = False
    after_failure: bool = False


class Job(NamedTuple):
    """Tells a rank to join a test's world."""

    body: Any
    """A `marks.body.Body`, which gives the rank its test, or a script's `Program`."""
    size: int
    seed: int
    """The seed of this launch. Each rank adds its own number to it."""
    timeout: float
    trace: bool
    rules: frozenset[Rule]
    debugging: Debugging
    rank: int = 0
    seconds: float = 0
    """The time limit for making the group."""
    world_name: str = ""
    """The name of the test's store and of its shared folder."""
    env: Environment = ()
    device: int | None = None
    store_address: tuple[str, int] | None = None
    """The address of a TCP store for the ranks to meet in, where a file will not do."""
    hosts: int = 1
    agent_port: int | None = None
    """The MASTER_PORT that the rank is given, if it gets torchrun's variables."""
    devices_wanted: int = 0
    """How many devices the test needs, if only the rank can count them."""
    devices_are_required: bool = False
    shake: Shake | None = None


class RunPhase(NamedTuple):
    """Tells a rank to run the next phase, within `seconds`."""

    phase: When
    seconds: float
    next_test: TestKey | None = None
    """The test that comes next. Teardown keeps the fixtures that the two tests share."""


class Leave(NamedTuple):
    """Tells a rank to destroy its groups, and perhaps to end."""

    seconds: float
    exit: bool
    destroy: bool = True


class HangUp:
    """Tells a failed rank to break its connections, which frees the peers that wait for it."""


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
"""The orders that a rank hears even while it is busy."""
Order = Job | RunPhase | Leave | Signal | PostMortem | DebuggerInput | Urgent
