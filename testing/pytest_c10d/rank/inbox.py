import collections
import select
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from .. import garbage
from ..protocol.orders import Job, Leave, PostMortem, Step, Typed, Urgent
from ..unpatched import Real

_INTERVAL = 0.05


class Inbox:
    """Receives the controller's orders, and hears the urgent ones even while the rank is busy."""

    def __init__(
        self, connection: "Connection[Any, Any]", on_urgent: Callable[[Urgent], None]
    ) -> None:
        self._connection = connection
        self._on_urgent = on_urgent
        self._reading = threading.Lock()
        self._has_order: Callable[[int], object] = connection.poll
        if sys.platform != "win32":
            # Unlike the connection's own, this reads no clock that a test may have mocked.
            poller = select.poll()
            poller.register(connection, select.POLLIN)
            self._has_order = poller.poll
        self.held: collections.deque[Job | Step | Leave | PostMortem] = collections.deque()
        self._typed: collections.deque[str] = collections.deque()
        Real.start_thread(self._listen, ())

    def take(self) -> Job | Step | Leave | PostMortem:
        # Read in the caller's thread, since a hand-over would add a third to a small test.
        with self._reading:
            while not self.held:
                self._read()
        return self.held.popleft()

    def take_line(self) -> str:
        """For the debugger, in any thread. Whichever thread reads next will put it here."""
        while not self._typed:
            Real.sleep(_INTERVAL / 5)
        return self._typed.popleft()

    def _listen(self) -> None:
        while True:
            Real.sleep(_INTERVAL)
            # A collection in this thread would run the test's finalizers here.
            garbage.turn.acquire()
            threshold = garbage.pause()
            if self._reading.acquire(False):
                try:
                    while self._has_order(0):
                        self._read()
                except OSError:
                    Real.exit(1)
                self._reading.release()
            garbage.resume(threshold)
            garbage.turn.release()

    def _read(self) -> None:
        try:
            order = self._connection.recv()
        except (EOFError, OSError):
            Real.exit(1)
        if isinstance(order, Urgent):
            self._on_urgent(order)
        elif isinstance(order, Typed):
            self._typed.append(order.line)
        else:
            self.held.append(order)
