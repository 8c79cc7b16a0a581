"""What every launcher offers."""

import contextlib
import select
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, Protocol, TypeVar

from ..protocol.orders import Order
from ..protocol.reports import Imports, Message
from .files import RankFiles

_MOST_SPARES = 4
_TICK = 0.05
_MOST_WAITABLES = 60
"""Windows' limit. Any ranks beyond it are heard at the next tick."""


class RankProcess(Protocol):
    """A process that can be a rank. It first reports the phase "start"."""

    files: RankFiles
    started: bool

    def send(self, command: Order) -> None:
        """Never fails: a dead process shows in `receive`."""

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


_Rank = TypeVar("_Rank", bound=RankProcess)


class Spares(Generic[_Rank]):
    """Processes that a launcher has started before any test needs them."""

    def __init__(self, start_one: Callable[[], _Rank]) -> None:
        self._start_one = start_one
        self._waiting: list[_Rank] = []

    def __iter__(self) -> Iterator[_Rank]:
        return iter(self._waiting)

    def take(self, count: int) -> list[RankProcess]:
        self._fill(count)
        ranks: list[RankProcess] = list(self._waiting[:count])
        del self._waiting[:count]
        return ranks

    def stand_by(self, count: int) -> None:
        self._fill(min(count, _MOST_SPARES))

    def drop(self) -> None:
        for spare in self._waiting:
            spare.close()
            spare.files.discard()
        self._waiting = []

    def _fill(self, count: int) -> None:
        while len(self._waiting) < count:
            self._waiting.append(self._start_one())


class Launcher(Protocol):
    """A way to start ranks: by fork, by spawn, or under torchrun's processes."""

    def start(self, count: int) -> list[RankProcess]:
        """Begin to start processes, without waiting for them."""

    def stand_by(self, count: int) -> None:
        """Begin to start spares, for a later `start` of so many."""

    def preload(self, imports: Imports) -> None:
        """Hear of modules that a rank had to import."""


class Channel:
    """One end of a pipe, which goes quiet instead of raising when the other end is gone."""

    def __init__(self, connection: "Connection[Any, Any]") -> None:
        self.connection = connection

    @property
    def is_open(self) -> bool:
        return not self.connection.closed

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(message)

    def receive(self) -> Any:
        try:
            return self.connection.recv() if self.is_open and self._is_ready() else None
        except (EOFError, OSError):
            self.close()
            return None

    def waitables(self) -> list[Any]:
        return [self.connection] if self.is_open else []

    def close(self) -> None:
        self.connection.close()

    def _is_ready(self) -> bool:
        if sys.platform != "linux":
            return self.connection.poll()
        # Connection.poll builds a selector each time, which comes to a millisecond a test.
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        return bool(poller.poll(0))
