"""What every rank's process offers, and how to wait for some."""

import contextlib
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol, TypeVar

from ..protocol.orders import Order
from ..protocol.reports import Message
from .files import RankFiles

_TICK = 0.05
_STACK_WAIT = 1.5
_MOST_WAITABLES = 60
"""Windows' limit. Any ranks beyond it are heard at the next tick."""

_T = TypeVar("_T")


class RankProcess(Protocol):
    """A process that can be a rank. Unless it is a script, it first reports the phase "start"."""

    files: RankFiles
    started: bool

    def send(self, order: Order) -> None:
        """Never fails. If the process is dead, `receive` says so."""

    def receive(self) -> Message | None:
        """The next event, without waiting. Once the process has ended, always its exit."""

    def waitables(self) -> Sequence[Any]:
        """What to pass to `multiprocessing.connection.wait` to wake at the next event."""

    def kill(self) -> None:
        """Begin to end the process and all that it started."""

    def close(self) -> object:
        """Kill it, wait until it is gone, and free what was held for it."""


def wait_for(ranks: Sequence[RankProcess], *others: Any) -> None:
    """Sleep until one of them may have a message, or for a tick."""
    each = [rank.waitables() for rank in ranks]
    # A rank with nothing to wait on has closed its channel, and its exit is about to show.
    timeout = _TICK if all(each) else 0.002
    if waitables := list({id(one): one for several in (others, *each) for one in several}.values()):
        wait(waitables[:_MOST_WAITABLES], timeout)
    else:
        time.sleep(timeout)


def wait_until(look: Callable[[], _T], seconds: float, waitables: Callable[[], Any] = list) -> _T:
    """Gives the first value of `look` that is true, or its last one once the time has run out."""
    limit = time.monotonic() + seconds
    while not (value := look()) and time.monotonic() < limit:
        wait(found, _TICK) if (found := waitables()) else time.sleep(0.005)
    return value


def stacks_of(ranks: Mapping[int, RankProcess]) -> dict[int, str]:
    """Waits until the stacks are whole that busy ranks dump by themselves at their deadline."""
    stacks: dict[int, str] = {}
    give_up = time.monotonic() + _STACK_WAIT
    while True:
        before = stacks
        stacks = {number: rank.files.stack() for number, rank in ranks.items()}
        if (all(stacks.values()) and stacks == before) or time.monotonic() > give_up:
            return stacks
        time.sleep(0.02)


class Channel:
    """One end of a pipe, which goes quiet instead of raising when the other end is gone."""

    def __init__(self, connection: "Connection[Any, Any]") -> None:
        self.connection = connection

    @property
    def is_open(self) -> bool:
        return not self.connection.closed

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):
            self.connection.send_bytes(pickle.dumps(message))

    def receive(self) -> Any:
        try:
            is_ready = self.is_open and self.connection.poll()
            return self.connection.recv() if is_ready else None
        except (EOFError, OSError):
            self.close()
            return None

    def waitables(self) -> list[Any]:
        return [self.connection] if self.is_open else []

    def close(self) -> None:
        self.connection.close()
