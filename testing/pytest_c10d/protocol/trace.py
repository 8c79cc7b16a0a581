"""The records of a trace. They are tuples of plain values, so that they marshal fast."""

from typing import Literal, NamedTuple

from .facts import Fact
from .rules import Model, Rule

GroupKey = tuple[tuple[int, ...], str, int]
"""Identifies a group on all of its ranks.

It has the group's ranks (empty for the default group), torch's name for the group, and how many
such groups came before.
"""
Communicator = tuple[GroupKey, frozenset[int | None]]
"""Identifies one of NCCL's communicators.

It has the group, and the pair of ranks whose unbatched transfers it carries. The pair is empty for
the group's main communicator.
"""
Line = tuple[str, int, str]
"""A call's place: the user's file and line, and the library function that made the call, if any."""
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
"""What torch itself made a call for. `diagnosis.remedies` has the words for each purpose."""

NOWHERE: Line = ("", 0, "")
ANY_SOURCE = -1
NEW_GROUP = "new_group"
STORE = "store"
POINT_TO_POINT = ("send", "recv")


class TracedCall(NamedTuple):
    """One call of `torch.distributed`.

    A field that is None is unknown, or may differ between ranks.
    """

    op: str
    """The operation that the backend was asked for."""
    group: GroupKey | None = None
    """The call's group, or None if the call cannot be matched with other ranks' calls."""
    group_size: int = 0
    position: int | None = None
    """For a collective, how many collectives came before it on its group."""
    hidden: int = 0
    """How many of the group's earlier collectives came from C++, and so are not in the trace."""
    name: str = ""
    """The `torch.distributed` function that the user called, if that is not `op`."""
    line: Line = NOWHERE
    shape: tuple[int, ...] = ()
    """The shape of the tensor. It is known only if `dtype` is."""
    size: int | tuple[int, ...] | None = None
    dtype: str | None = None
    reduce_op: str | None = None
    root: int | None = None
    peer: int | None = None
    tag: int | None = None
    exchange: tuple[int, tuple[int, ...], tuple[int, ...]] | None = None
    """For an all-to-all: the rank's index in the group, how many elements it sends to each member,
    and how many it expects from each.
    """
    serial: int = 0
    timeout: float | None = None
    """The timeout given to the call itself, in seconds."""
    handling: str = ""
    """The exception that the rank was handling as it made the call."""
    purpose: Purpose | None = None
    making: tuple[GroupKey, str, tuple[int, ...]] | None = None
    """For `new_group`: the default group, and the new group's name and members."""
    dimension: str = ""
    """The name of the mesh dimension that the call's group belongs to, or is being made for."""
    thread: str = ""
    """The Python thread that made the call, in words. It is empty for the main thread."""
    entry: int | None = None
    """The call's place in NCCL's queue: its own serial, or that of the first call of its batch.

    It is None if NCCL's rules do not apply to the call.
    """
    is_batched: bool = False
    strides: tuple[int, ...] = ()
    """The strides of the call's tensor, if NCCL's rules apply and the tensor is not contiguous."""
    module: str | None = None
    """The name of the module for which FSDP has made the call. It is empty for the root module."""

    @property
    def title(self) -> str:
        """The name by which a report refers to the call."""
        return self.name or self.op

    def communicator(self, rank: int, model: Model = "lazy") -> Communicator:
        """Returns the communicator that NCCL would use for this call of `rank`."""
        assert self.group is not None
        is_paired = self.op in POINT_TO_POINT and not self.is_batched and model == "lazy"
        return self.group, frozenset((rank, self.peer) if is_paired else ())


class Waited(NamedTuple):
    """Records that the rank has waited for the calls with this `entry`."""

    entry: int


class Refusal(NamedTuple):
    """Records that the call with this serial raised as it was issued."""

    serial: int


class GroupState(NamedTuple):
    """What one rank knows about one of its groups."""

    members: tuple[int, ...]
    issued: int | None
    """How many collectives the rank has issued, from Python or C++.

    It is None once an error has put the count in doubt.
    """
    hidden: int = 0
    """How many of those collectives came from C++."""
    timeout: float | None = None
    destroyed: bool = False
    oldest_unfinished: tuple[int, str] | None = None
    """The position of the oldest unfinished collective and the backend's name for it, if known."""
    gave_up: bool = False
    """Whether a wait on the group may have raised.

    The ranks' calls on it then need not add up, and the group may be unusable.
    """


class GroupStates(NamedTuple):
    """The states of a rank's groups at the end of a phase."""

    groups: dict[GroupKey, GroupState]


class Unchecked(NamedTuple):
    """Something that the checks could not look at, in words."""

    what: str
    by_the_rules: bool | None = False
    """True if only NCCL's rules have left this out, and False if the diagnosis has too.

    It is None if the gap does not concern NCCL's rules.
    """


class Replicas(NamedTuple):
    """One rank's digests, after an optimizer's step, of the parameters that `ranks` keep equal."""

    ranks: tuple[int, ...]
    joins: int
    """How often a `Join` has been entered or left. Inside a `Join`, some ranks take fewer steps."""
    turn: int
    """Numbers the records for these ranks, since a `Join` was last entered or left."""
    step: int
    line: Line
    digests: dict[str, str]
    began: dict[str, str] | None = None
    """The digests before the first step, if the program seems to reduce its gradients by hand."""
    is_unsynced: bool = False
    """Whether the step was taken under DDP's `no_sync`."""


class Averaged(NamedTuple):
    """Records that a parameter was all-reduced after steps under `no_sync`, as in local SGD."""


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
    """The condition under which the program goes wrong. It is empty if it always does."""
    only_on: Model | None = None
    """The kind of communicator on which the program goes wrong, or None for both kinds."""
    elsewhere_if: str = ""
    """The condition under which the program goes wrong on the other kind of communicator, if any.
    """
    from_release: str = ""
    """The first release of torch on which the program goes wrong. It is empty for all releases."""


class Status(NamedTuple):
    """What a rank is doing, as sampled by a background thread in that rank."""

    state: Literal["running", "waiting", "inside_torch", "finished"] = "running"
    """Whether the rank moves.

    "inside_torch" means that it stands still in torch's C++, which may or may not be a wait for a
    peer.
    """
    progress: object = None
    """A value that changes whenever the rank has moved."""
    call: TracedCall | None = None
    line: Line = NOWHERE
    gives_up_in: float | None = None
    """The seconds until the wait's own timeout ends it."""
    groups: dict[GroupKey, GroupState] | None = None
    lists_all_groups: bool = True
    """Whether `groups` is complete, so that the rank has not made a group which is missing there.
    """
    has_finished: bool = False
    """Whether the test's own thread has ended the phase, whatever the other threads do."""
    threads: tuple[tuple[str, Line], ...] = ()
    """The names and lines of other threads that might yet make a call."""
    blocked_in: Literal["call", "store", "torch", "device"] | None = None
    """What blocks the test's own thread, whatever the other threads do."""
    peers: tuple[int, ...] = ()
    """The ranks that could end a wait in a call, if they are known."""
    has_help: bool = False
    """Whether another thread of the test is not waiting, and so might end this wait."""
    is_issuing: bool = False
    """Whether the rank is still handing `call` to the backend, which may only be slow to connect.
    """
    is_blocking: bool = True
    """Whether the call that is being issued returns only once it is done."""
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
    """Whether some records were overwritten before they were read."""
    has_more: bool = False
