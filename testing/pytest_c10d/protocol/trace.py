"""The records of a trace. They are tuples of plain values, so that they marshal fast."""

from typing import Any, Literal, NamedTuple

from .facts import Fact
from .rules import Model, Rule

GroupKey = tuple[tuple[int, ...], str, int]
"""A group's ranks (none for the default group), torch's name for it, and how many came before."""
Communicator = tuple[GroupKey, frozenset[int | None]]
"""A group, and the pair of ranks whose unbatched transfers it carries, or none for its main one."""
Line = tuple[str, int, str]
"""The user's file and line, and the library function that made the call, if one did."""
Purpose = Literal[
    "gradients",
    "buckets",
    "buffers",
    "evaluation",
    "wrapping",
    "fsdp",
    "dtensor",
    "full tensor",
    "state dict",
    "async save",
    "functional",
]
"""What torch itself made a call for. `diagnosis.remedies` has the words for each."""

NOWHERE: Line = ("", 0, "")
ANY_SOURCE = -1
NEW_GROUP = "new_group"
STORE = "store"
POINT_TO_POINT = ("send", "recv")


class TracedCall(NamedTuple):
    """One call. None means unknown, or free to differ between ranks."""

    op: str
    """What the backend was asked for."""
    group: GroupKey | None = None
    """None if the call cannot be matched with other ranks' calls."""
    group_size: int = 0
    position: int | None = None
    """How many collectives came before it on the group."""
    hidden: int = 0
    """How many of those collectives came from C++, and so are not in the trace."""
    name: str = ""
    """The `torch.distributed` function that the user called, if it was another."""
    line: Line = NOWHERE
    shape: Any = None
    size: int | tuple[int, ...] | None = None
    dtype: str | None = None
    reduce_op: str | None = None
    root: int | None = None
    peer: int | None = None
    tag: int | None = None
    exchange: tuple[int, tuple[int, ...], tuple[int, ...]] | None = None
    """For all-to-all: own index in the group, elements sent to each, and expected from each."""
    serial: int = 0
    timeout: float | None = None
    """The timeout given to the call itself, in seconds."""
    handling: str = ""
    """The exception that the rank was handling as it made the call."""
    purpose: Purpose | None = None
    making: tuple[GroupKey, str, tuple[int, ...]] | None = None
    """For `new_group`: the default group, and the new one's name and members."""
    dimension: str = ""
    """The name of the mesh dimension that its group is, or is being made, for."""
    thread: str = ""
    """The Python thread that made it, in words, unless that is the main one."""
    entry: int | None = None
    """Set if NCCL's rules apply: its serial, or that of the first call of its batch."""
    is_batched: bool = False
    strides: tuple[int, ...] = ()
    """Of the tensor that it hands over or fills, if the rules apply and that is not contiguous."""
    module: str | None = None
    """The name of the module that FSDP has made it for. It is empty for the root."""

    @property
    def title(self) -> str:
        return self.name or self.op

    def communicator(self, rank: int, model: Model = "lazy") -> Communicator:
        assert self.group is not None
        is_paired = self.op in POINT_TO_POINT and not self.is_batched and model == "lazy"
        return self.group, frozenset((rank, self.peer) if is_paired else ())


class Waited(NamedTuple):
    """The rank has waited for the calls with this `entry`."""

    entry: int


class Refusal(NamedTuple):
    """The call with this serial raised as it was issued."""

    serial: int


class GroupState(NamedTuple):
    """One rank's account of a group."""

    members: tuple[int, ...]
    issued: int | None
    """Collectives so far, from Python or C++. None once an error has put that in doubt."""
    hidden: int = 0
    timeout: float | None = None
    destroyed: bool = False
    oldest_unfinished: tuple[int, str] | None = None
    """Its position and the backend's name for it, where the backend records them."""
    gave_up: bool = False
    """A wait on it may have raised, so its calls need not add up, and it may be unusable."""


class GroupStates(NamedTuple):
    """A rank's account of its groups at the end of a phase."""

    groups: dict[GroupKey, GroupState]


class Unchecked(NamedTuple):
    """Something that the checks could not look at, in words."""

    what: str
    by_the_rules: bool | None = False
    """Only NCCL's rules have left it out. None if it is nothing to them."""


class Replicas(NamedTuple):
    """After an optimizer's step: this rank's digests of parameters that `ranks` keep equal."""

    ranks: tuple[int, ...]
    joins: int
    """How often a `Join` has been entered or left. Inside one, some ranks take fewer steps."""
    turn: int
    """Counts such records for these ranks, since then."""
    step: int
    line: Line
    digests: dict[str, str]
    began: dict[str, str] | None = None
    """Set if gradients seem to be reduced by hand: the digests before the first step."""
    is_unsynced: bool = False
    """The step was taken under DDP's `no_sync`."""


class Averaged(NamedTuple):
    """After steps under `no_sync`, the program has all-reduced a parameter, as local SGD does."""


class Site(NamedTuple):
    """A call, or an access to a tensor, that has a part in a violation."""

    rank: int
    what: TracedCall | str
    line: Line
    role: str = ""


class Violation(NamedTuple):
    """One way in which a program would go wrong on NCCL."""

    rule: Rule
    problem: str
    fix: str
    sites: tuple[Site, ...]
    only_if: str = ""
    """When it goes wrong, unless it always does."""
    only_on: Model | None = None
    """The communicators on which it goes wrong, unless it does on both kinds."""
    elsewhere_if: str = ""
    """When it goes wrong on the other kind of communicator, if it can."""
    from_release: str = ""
    """The first release of torch on which it goes wrong, unless it does on all."""


class Status(NamedTuple):
    """What a rank is doing, sampled by a thread of its own."""

    state: Literal["running", "waiting", "inside_torch", "finished"] = "running"
    """`inside_torch` is a stop in torch's C++, which may or may not be a wait for a peer."""
    progress: object = None
    """Changes whenever the rank has moved."""
    call: TracedCall | None = None
    line: Line = NOWHERE
    gives_up_in: float | None = None
    """Seconds until the wait's own timeout."""
    groups: dict[GroupKey, GroupState] | None = None
    lists_all_groups: bool = True
    has_finished: bool = False
    """The test's own thread has ended the phase, whatever its other threads do."""
    threads: tuple[tuple[str, Line], ...] = ()
    """The names and lines of other threads that might yet make a call."""
    blocked_in: Literal["call", "store", "torch", "device"] | None = None
    """What holds the test's own thread, whatever its other threads do."""
    peers: tuple[int, ...] = ()
    """The ranks that could end a wait in a call, if they are known."""
    has_help: bool = False
    """Another thread of the test is not waiting, and so might end this wait."""
    is_issuing: bool = False
    """It is still handing `call` to the backend, which may only be slow to connect."""
    is_blocking: bool = True
    """The call that it is issuing is to return only once it is done."""
    taken: int = 0
    """The serial of the last call that the backend has taken."""
    is_frozen: bool = False
    rank: int | None = None
    sample: int = 0
    clock: float = 0.0
    cpu: float = 0.0


Record = (
    TracedCall | Waited | Refusal | GroupStates | Violation | Unchecked | Replicas | Averaged | Fact
)


class Batch(NamedTuple):
    """The next records of a trace."""

    records: tuple[Record, ...] = ()
    lost: bool = False
    """Some records were overwritten before they were read."""
    has_more: bool = False
