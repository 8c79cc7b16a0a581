"""The tracer's records of a group and of a wait, and the interface for listening to calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from .._compat import torch_api
from ..protocol.trace import GroupKey, TracedCall

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Pretence:
    """A hook that pretend GPUs set, since they know which calls NCCL would get.

    Without pretend GPUs, the tracer has to assume that.
    """

    is_on_nccl: ClassVar[Callable[[Any, Sequence[Any]], bool] | None] = None
    """A function that tells, from a process group and a call's arguments, if NCCL gets the call."""


@dataclass
class Group:
    """A process group that this rank is in."""

    key: GroupKey
    members: tuple[int, ...]
    timeout: float | None
    reference: Callable[[], "ProcessGroup | None"] = lambda: None
    """A weak reference to torch's process group."""
    sequence: int | None = None
    """The backend's own count of calls after the last traced call, if the backend keeps one."""
    issued: int = 0
    """How many collectives this rank has issued on the group, from Python or C++."""
    hidden: int = 0
    """How many of the issued collectives came from C++, and so are not in the trace."""
    trusted: bool = True
    """Whether positions on this group line up with the other members'."""
    destroyed: bool = False
    gave_up: bool = False
    """Whether a call or wait on the group may have raised, so that its calls need not add up."""
    is_for_the_cpu: bool = False
    """Whether the program asked for gloo, so that the group would not be NCCL on a cluster."""
    is_mixed: bool = False
    """Whether the group has a CPU backend beside another, as "cpu:gloo,cuda:nccl" does."""
    dimension: str = ""
    origin: str = ""
    """A phrase for messages that says where the group was made."""

    def would_use_nccl(self, call: TracedCall, arguments: Sequence[Any]) -> bool:
        """Tells whether NCCL would get this call on a cluster."""
        if Pretence.is_on_nccl:
            return Pretence.is_on_nccl(self.reference(), arguments)
        # async_save refuses a group that has no backend for the CPU.
        is_for_objects = "object" in call.name or call.op == "monitored_barrier"
        is_on_the_cpu = call.purpose == "async save" or (self.is_mixed and is_for_objects)
        return not (self.is_for_the_cpu or is_on_the_cpu)

    def present_timeout(self) -> float | None:
        """Returns the shorter of the group's first timeout and its backend's present timeout."""
        process_group = self.reference()
        told = None if process_group is None else torch_api.group_timeout(process_group)
        return min(filter(None, (told, self.timeout)), default=None)

    def unseen(self, process_group: "ProcessGroup") -> int:
        """Returns how many calls the backend has counted that the tracer has not."""
        now = None if self.sequence is None else torch_api.sequence_number(process_group)
        return 0 if now is None or self.sequence is None else max(now - self.sequence, 0)


@dataclass(slots=True)
class Wait:
    """A call or a wait that a thread is inside."""

    call: TracedCall
    group: Group | None
    timeout: float | None
    """The timeout given to the wait itself. Its call and its group may have others."""
    since: float
    issuing: bool
    """Whether the thread is handing the call to the backend, and not waiting for it later."""
    is_blocking: bool = True
    """Whether the caller has asked for a call that returns only once it is done."""

    def limit(self) -> float | None:
        """Returns the seconds after which the wait times out, or None if no timeout is known."""
        of_the_group = self.group.present_timeout() if self.group else None
        return min(filter(None, (self.timeout, self.call.timeout, of_the_group)), default=None)


class Listener:
    """The base of objects that the tracer tells of each call, such as a recorder or a shaker.

    Each method runs in the thread that makes the call.
    """

    def before_call(self) -> None:
        """Runs before a call gets its position among the calls of its group."""

    def began(self, wait: Wait) -> None:
        """Runs when the thread has entered a call, a wait for a call, or a wait in a store."""

    def ended(self, wait: Wait, *, raised: bool = False, is_awaited_in_cpp: bool = False) -> None:
        """Runs when the thread has left the call or the wait."""
