"""What the tracer knows of a group and of a wait, and how others hear of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .._compat import torch_api
from ..protocol.trace import GroupKey, TracedCall


class Pretence:
    """With pretend GPUs it is known which calls NCCL would get, and need not be assumed."""

    is_on_nccl: ClassVar[Callable[[Any, Sequence[Any]], bool] | None] = None
    """Gets a process group, and a call's arguments."""


@dataclass
class Group:
    """A process group that this rank is in."""

    key: GroupKey
    members: tuple[int, ...]
    timeout: float | None
    reference: Callable[[], Any] = lambda: None
    sequence: int | None = None
    """The backend's own count after the last call that we saw, if it keeps one."""
    issued: int = 0
    hidden: int = 0
    trusted: bool = True
    """Whether positions on this group line up with the other members'."""
    destroyed: bool = False
    gave_up: bool = False
    is_for_the_cpu: bool = False
    """It was asked to be gloo, and so would not be NCCL on a cluster."""
    is_mixed: bool = False
    """It has a backend for the CPU beside another, as "cpu:gloo,cuda:nccl" does."""
    dimension: str = ""
    origin: str = ""
    """Where it was made, in words."""

    def would_use_nccl(self, call: TracedCall, arguments: Sequence[Any]) -> bool:
        if Pretence.is_on_nccl:
            return Pretence.is_on_nccl(self.reference(), arguments)
        # async_save refuses a group that has no backend for the CPU.
        is_for_objects = "object" in call.name or call.op == "monitored_barrier"
        is_on_the_cpu = call.purpose == "async save" or (self.is_mixed and is_for_objects)
        return not (self.is_for_the_cpu or is_on_the_cpu)

    def present_timeout(self) -> float | None:
        process_group = self.reference()
        told = None if process_group is None else torch_api.group_timeout(process_group)
        return min(filter(None, (told, self.timeout)), default=None)

    def unseen(self, process_group: Any) -> int:
        """How many calls the backend has counted that we have not."""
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
    is_blocking: bool = True
    """The caller has asked for a call that returns only once it is done."""

    def limit(self) -> float | None:
        """After how many seconds it gives up."""
        of_the_group = self.group.present_timeout() if self.group else None
        return min(filter(None, (self.timeout, self.call.timeout, of_the_group)), default=None)


class Listener:
    """A recording or a variation. Each method runs in the thread that makes the call."""

    def before_call(self) -> None:
        """Before the call has its place among those of its group."""

    def began(self, wait: Wait) -> None:
        """The thread is inside a call, or a wait for one or for a store."""

    def ended(self, wait: Wait, *, raised: bool = False, is_awaited_in_cpp: bool = False) -> None:
        """It has come out again."""
