"""What every launcher offers."""

import contextlib
import pickle
import select
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol, TypeVar

from ..protocol.orders import Order, Seat
from ..protocol.reports import Imports, Message
from .files import RankFiles

_MOST_SPARES = 4
_TICK = 0.05
_MOST_WAITABLES = 60
"""Windows' limit. Any ranks beyond it are heard at the next tick."""

_T = TypeVar("_T")


class RankProcess(Protocol):
    """A process that can be a rank. It first reports the phase "start"."""

    files: RankFiles
    started: bool

    def send(self, command: Order) -> None:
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
        _wait(waitables, timeout)
    else:
        time.sleep(timeout)


def _wait(waitables: list[Any], seconds: float) -> bool:
    if sys.platform != "linux":
        return bool(wait(waitables[:_MOST_WAITABLES], seconds))
    # That function builds a selector each time, which comes to a millisecond a test.
    poller = select.poll()
    for one in waitables:
        poller.register(one, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def wait_until(look: Callable[[], _T], seconds: float, waitables: Callable[[], Any] = list) -> _T:
    """Gives the first value of `look` that is true, or its last one once the time has run out."""
    limit = time.monotonic() + seconds
    while not (value := look()) and time.monotonic() < limit:
        wait(found, _TICK) if (found := waitables()) else time.sleep(0.005)
    return value


class Launcher:
    """A way to start ranks. It keeps spares, which it has started before any test needs them."""

    def __init__(self, start_one: Callable[[Seat], Any]) -> None:
        self._start_one = start_one
        self._spares: list[tuple[Seat, Any]] = []

    def start(self, seats: Sequence[Seat]) -> list[RankProcess]:
        """Begin to start a process for each seat, without waiting for them."""
        if not all(spare.is_alive() for _, spare in self._spares):
            self.drop_spares()
        return [self._take(seat) for seat in seats]

    def stand_by(self, seats: Sequence[Seat]) -> Sequence[RankProcess]:
        """Begin to start spares. The next `start` for these seats gives them, if they are alive."""
        spares = [(seat, self._take(seat)) for seat in seats[:_MOST_SPARES]]
        self._spares[:0] = spares
        self.drop_spares(keep=2 * _MOST_SPARES)
        return [spare for _, spare in spares]

    def preload(self, imports: Imports) -> None:
        """Takes the modules that a rank had to import, so that later ranks can start with them."""

    def close(self) -> None:
        self.drop_spares()

    def _take(self, seat: Seat) -> Any:
        fitting = (n for n, (its_seat, _) in enumerate(self._spares) if its_seat == seat)
        found = next(fitting, None)
        return self._start_one(seat) if found is None else self._spares.pop(found)[1]

    def drop_spares(self, keep: int = 0) -> None:
        while len(self._spares) > keep:
            self._spares[-1][1].close()
            self._spares.pop()[1].files.discard()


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
            is_ready = self.is_open and _wait([self.connection], 0)
            return self.connection.recv() if is_ready else None
        except (EOFError, OSError):
            self.close()
            return None

    def waitables(self) -> list[Any]:
        return [self.connection] if self.is_open else []

    def close(self) -> None:
        self.connection.close()
