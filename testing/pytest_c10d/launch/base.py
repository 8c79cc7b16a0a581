"""The interface of a rank's process, and ways to wait for such processes."""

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
"""Windows cannot wait on more objects at once. Further ranks are heard at the next tick."""

_T = TypeVar("_T")


class RankProcess(Protocol):
    """The controller's handle on a process that can be a rank.

    Unless the process is a script, its first report is that of the phase "start".
    """

    files: RankFiles
    started: bool
    """Whether the process has reported the phase "start". A script counts as started at once."""

    def send(self, order: Order) -> None:
        """Sends an order to the process. This never fails: `receive` reports a dead process."""

    def receive(self) -> Message | None:
        """Returns the process's next message without waiting, or None if there is none yet.

        Once the process has ended and its reports have been read, every call returns its exit.
        """

    def waitables(self) -> Sequence[Any]:
        """Returns what to pass to `multiprocessing.connection.wait` to wake at the next message."""

    def kill(self) -> None:
        """Begins to end the process and all the processes that it started."""

    def close(self) -> object:
        """Kills the process, waits until it is gone, and frees what was held for it."""


def wait_for(ranks: Sequence[RankProcess], *others: Any) -> None:
    """Sleeps for at most a tick, until a rank or one of the `others` may have a message."""
    by_rank = [rank.waitables() for rank in ranks]
    # A rank with nothing to wait on has closed its channel, and its exit is about to show.
    timeout = _TICK if all(by_rank) else 0.002
    distinct = {id(one): one for several in (others, *by_rank) for one in several}
    if distinct:
        wait(list(distinct.values())[:_MOST_WAITABLES], timeout)
    else:
        time.sleep(timeout)


def wait_until(look: Callable[[], _T], seconds: float, waitables: Callable[[], Any] = list) -> _T:
    """Calls `look` until it returns a true value or the time runs out, and returns its last value.

    Between calls, the wait ends early if one of the objects that `waitables` returns is ready.
    """
    limit = time.monotonic() + seconds
    value = look()
    while not value and time.monotonic() < limit:
        if found := waitables():
            wait(found, _TICK)
        else:
            time.sleep(0.005)
        value = look()
    return value


def stacks_of(ranks: Mapping[int, RankProcess]) -> dict[int, str]:
    """Returns the stack of each rank, which a busy rank dumps by itself at its deadline.

    The function waits a short time for every dump to appear and to stop growing.
    """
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
        """Returns the next message, or None if none has come or the other end is gone."""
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
