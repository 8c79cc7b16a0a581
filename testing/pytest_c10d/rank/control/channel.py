"""A rank's end of its channel to the controller."""

import collections
import faulthandler
import math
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
_SLACK, _NOTICE = 0.02, 1.0
"""Deadlines this close are the same one. A timer is put right this long before it would go off."""
# Bound now, since tests mock them.
_truncate, _pickle = os.ftruncate, pickle.dumps


class Inbox:
    """Receives the controller's orders, and hears the urgent ones even while the rank is busy."""

    def __init__(
        self,
        connection: "Connection[Any, Any]",
        on_urgent: Callable[[Urgent], None],
        on_tick: Callable[[], None],
    ) -> None:
        self._connection = connection
        self._on_urgent, self._on_tick = on_urgent, on_tick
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
        self._on_tick()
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


class StackTimer:
    """Leaves the rank's stack in a file at a deadline, even while a C call holds the GIL.

    Setting faulthandler's timer starts a thread, which costs more than a small phase. So a timer
    that would come too early stays as it is, until it is about to go off.
    """

    def __init__(self, file: int) -> None:
        self._file, self._lock = file, threading.RLock()
        self._deadline = self._set_for = math.inf

    def set(self, seconds: float) -> None:
        with self._lock:
            self._deadline = Real.monotonic() + min(max(seconds, 1e-3), 1e6)
            self.tend()

    def clear(self) -> None:
        self._deadline = math.inf

    def tend(self) -> None:
        """Call it several times a second."""
        with self._lock:
            now, deadline = Real.monotonic(), self._deadline
            is_early = self._set_for < min(deadline - _SLACK, now + _NOTICE)
            if not (is_early or self._set_for > deadline + _SLACK):
                return
            if self._set_for <= now and deadline < math.inf:
                # It has gone off for an earlier deadline.
                _truncate(self._file, 0)
            if deadline < math.inf:
                faulthandler.dump_traceback_later(max(deadline - now, 1e-3), file=self._file)
                self._set_for = deadline
            elif self._set_for > now:
                faulthandler.cancel_dump_traceback_later()
                self._set_for = math.inf


class Outbox:
    """Sends one report for each phase, and leaves the rank's stack in a file if that is late."""

    def __init__(self, connection: "Connection[Any, Any]", stack_file: int) -> None:
        self._connection, self.timer = connection, StackTimer(stack_file)
        self._sending = threading.Lock()
        self._owed: list[Phase] = []
        self.phase_ends = 0.0

    def begin(self, phase: Phase, seconds: float) -> None:
        self.timer.set(seconds)
        self.phase_ends = Real.monotonic() + seconds
        self._owed.append(phase)

    def extend(self, seconds: float) -> None:
        if self._owed:
            self.timer.set(seconds)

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
        self.timer.clear()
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
