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

_INTERVAL = 0.01
# Bound now, since tests mock them.
_truncate, _pickle = os.ftruncate, pickle.dumps


class Inbox:
    """Receives the controller's orders, and hears the urgent ones even while the rank is busy."""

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
            # Unlike the connection's own, this reads no clock that a test may have mocked.
            poller = select.poll()
            poller.register(connection, select.POLLIN)
            self._has_order = poller.poll
        self.held: collections.deque[Held] = collections.deque()
        self._typed: collections.deque[str] = collections.deque()
        Real.start_thread(gc_pause.repeat_unnoticed, (self._listen,))

    def close(self) -> None:
        """Lets go of the rank's objects. A thread that outlasts Python would keep them alive."""
        self._on_urgent = lambda order: None

    def take(self) -> Held:
        # Read in the caller's thread, since a hand-over would add a third to a small test.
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
    """Sends one report for each phase, and leaves the rank's stack in a file if that is late."""

    def __init__(self, connection: "Connection[Any, Any]", stack_file: int) -> None:
        self._connection = connection
        self._stack_file = stack_file
        self._sending = threading.Lock()
        self._owed: list[Phase] = []
        self.phase_ends = 0.0

    def begin(self, phase: Phase, seconds: float) -> None:
        # A rank that has only just met an earlier deadline has left its stack of then.
        _truncate(self._stack_file, 0)
        self.dump_stack_in(seconds)
        self.phase_ends = Real.monotonic() + seconds
        self._owed.append(phase)

    def dump_stack_in(self, seconds: float) -> None:
        """Sets a timer that works even while a C call holds the GIL."""
        faulthandler.dump_traceback_later(min(max(seconds, 1e-3), 1e6), file=self._stack_file)

    def extend(self, seconds: float) -> None:
        if self._owed:
            self.dump_stack_in(seconds)

    def claim(self) -> Phase | None:
        """Takes the phase that has yet to be reported. The thread that gets it must report it."""
        try:
            return self._owed.pop()
        except IndexError:
            return None

    def report(self, report: Report) -> None:
        """Sends the report, unless the phase has already been reported as stopped."""
        if self.claim():
            self.send(report)

    def send(self, report: Report) -> None:
        faulthandler.cancel_dump_traceback_later()
        self.transmit(report)

    def transmit(self, message: Report | DebuggerOutput) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            # A full disk is the controller's to name.
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()  # type: ignore[union-attr]
        try:
            with self._sending:
                self._connection.send_bytes(_pickle(message))
        except OSError:
            Real.exit(1)
