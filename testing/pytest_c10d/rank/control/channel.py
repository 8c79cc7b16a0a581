"""A rank's end of its channel to the controller."""

import collections
import faulthandler
import os
import pickle
import select
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from ... import gc_pause
from ...protocol.orders import (
    DebuggerInput,
    Job,
    Leave,
    Phase,
    PostMortem,
    RunPhase,
    Urgent,
)
from ...protocol.reports import DebuggerOutput, Report
from ...unpatched import Real

Held = Job | RunPhase | Leave | PostMortem
"""The orders that wait in the inbox until the rank is free to take them."""

_INTERVAL = 0.01
# These functions are bound at import, since tests may mock them.
_truncate = os.ftruncate
_pickle = pickle.dumps


class Inbox:
    """The receiver of the controller's orders. It hears urgent ones even while the rank is busy."""

    def __init__(
        self,
        connection: "Connection[Any, Any]",
        on_urgent: Callable[[Urgent], None],
    ) -> None:
        self._connection = connection
        self._on_urgent = on_urgent
        self._reading = threading.Lock()
        self._has_order: Callable[[int], object] = connection.poll
        if sys.platform != "win32":
            # Unlike the connection's `poll`, this poller reads no clock that a test may mock.
            poller = select.poll()
            poller.register(connection, select.POLLIN)
            self._has_order = poller.poll
        self.held: collections.deque[Held] = collections.deque()
        self._typed: collections.deque[str] = collections.deque()
        Real.start_thread(gc_pause.repeat_unnoticed, (self._listen,))

    def close(self) -> None:
        """Drops the inbox's reference to the rank's objects.

        The listening thread outlasts Python's exit, and would keep those objects from being freed.
        """
        self._on_urgent = lambda order: None

    def take(self) -> Held:
        """Waits for the next order that is not urgent, and returns it."""
        # The caller's own thread reads, since a hand-over would add a third to a small test's time.
        with self._reading:
            while not self.held:
                self._read()
        return self.held.popleft()

    def take_line(self) -> str:
        """Waits for a line for the debugger, which another thread reads from the channel."""
        while not self._typed:
            Real.sleep(_INTERVAL)
        return self._typed.popleft()

    def _listen(self) -> None:
        """Reads the orders that have arrived, unless `take` is reading. Another thread calls it."""
        if self._reading.acquire(False):
            try:
                while self._has_order(0):
                    self._read()
            except OSError:
                Real.exit(1)
            self._reading.release()

    def _read(self) -> None:
        try:
            order = self._connection.recv()
        except (EOFError, OSError):
            Real.exit(1)
        if isinstance(order, Urgent):
            self._on_urgent(order)
        elif isinstance(order, DebuggerInput):
            self._typed.append(order.line)
        else:
            self.held.append(order)


class Outbox:
    """The sender of a rank's reports, one for each phase.

    If a phase passes its deadline, the rank's stack is left in a file for the controller.
    """

    def __init__(self, connection: "Connection[Any, Any]", stack_file: int) -> None:
        self._connection = connection
        self._stack_file = stack_file
        self._sending = threading.Lock()
        self._owed: list[Phase] = []
        self.phase_ends = 0.0

    def begin(self, phase: Phase, seconds: float) -> None:
        """Notes that the phase's report is owed, and sets the timer that dumps the stack."""
        # A rank that has only just met an earlier deadline may have dumped its stack then.
        _truncate(self._stack_file, 0)
        self.dump_stack_in(seconds)
        self.phase_ends = Real.monotonic() + seconds
        self._owed.append(phase)

    def dump_stack_in(self, seconds: float) -> None:
        """Sets a timer that dumps the rank's stack, even while a C call holds the GIL."""
        faulthandler.dump_traceback_later(min(max(seconds, 1e-3), 1e6), file=self._stack_file)

    def extend(self, seconds: float) -> None:
        """Sets the stack's timer anew after a pause for a debugger, if a phase is running."""
        if self._owed:
            self.dump_stack_in(seconds)

    def claim(self) -> Phase | None:
        """Takes and returns the phase whose report is still owed, or None if none is.

        Only one thread can get the phase, and that thread must report it.
        """
        try:
            return self._owed.pop()
        except IndexError:
            return None

    def report(self, report: Report) -> None:
        """Sends the report, unless the phase has already been reported as stopped."""
        if self.claim():
            self.send(report)

    def send(self, report: Report) -> None:
        """Cancels the stack's timer and sends the report, whether or not one is owed."""
        faulthandler.cancel_dump_traceback_later()
        self.transmit(report)

    def transmit(self, message: Report | DebuggerOutput) -> None:
        """Flushes the rank's output and sends a message. Exits if the controller is gone."""
        for stream in (sys.__stdout__, sys.__stderr__):
            # If the disk is full, the controller finds that out and says so.
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()  # type: ignore[union-attr]
        try:
            with self._sending:
                self._connection.send_bytes(_pickle(message))
        except OSError:
            Real.exit(1)
