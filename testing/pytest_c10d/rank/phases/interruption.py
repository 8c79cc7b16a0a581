"""Gets a rank's main thread out of a phase that the controller has given up on."""

import _thread
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from ...unpatched import Real

# Programs seldom handle this signal, and it does no harm if a test has reset its handler.
if sys.platform == "win32":
    _SIGNAL = signal.SIGBREAK
else:
    _SIGNAL = signal.SIGURG
_ATTEMPT_SECONDS = (0.1, 0.7, 0.2)


class Stopped(BaseException):
    """The exception that interrupts a test.

    It is not a `KeyboardInterrupt`, after which unittest would skip `tearDown`.
    """


class Interrupter:
    """The means to raise `Stopped` in the main thread. It must be made in that thread."""

    def __init__(self) -> None:
        self.main = Real.thread_id()
        self._is_in_phase = self._is_stopping = self._is_replaced = self._has_raised = False
        self._is_back = threading.Event()
        self._lock = threading.Lock()
        signal.signal(_SIGNAL, self._on_signal)

    def run(self, action: Callable[[], object]) -> None:
        """Calls `action`, and allows `Stopped` to be raised for as long as that runs."""
        __tracebackhide__ = True
        self._is_in_phase = True
        try:
            action()
        finally:
            self._is_in_phase = False

    def expect_stop(self) -> None:
        """Notes that the phase is to be stopped. Call it before `interrupt`."""
        self._is_back.clear()
        self._is_stopping, self._has_raised = True, False

    def interrupt(self, free: Callable[[], None]) -> bool:
        """Signals the main thread until it leaves the phase, and tells whether it is stuck.

        Call it from another thread. True means that the main thread is stuck in C, and that the
        caller must take over its work. `free` is a cruder way to end a wait in C, which is tried if
        the first signal does not help.
        """
        for attempt, seconds in enumerate(_ATTEMPT_SECONDS):
            if attempt == 1:
                Real.start_thread(free, ())
            if attempt == len(_ATTEMPT_SECONDS) - 1:
                self._has_raised = False
            if sys.platform == "win32":
                _thread.interrupt_main(_SIGNAL)
            else:
                signal.pthread_kill(self.main, _SIGNAL)
            if self._is_back.wait(seconds):
                return False
        with self._lock:
            self._is_replaced = not self._is_back.is_set()
            return self._is_replaced

    def come_back(self) -> None:
        """Notes that the main thread is out of the phase. Call it between phases.

        If another thread has taken over meanwhile, the call never returns in the main thread.
        """
        if self._is_stopping and Real.thread_id() == self.main:
            with self._lock:
                self._is_stopping = False
                self._is_back.set()
            if self._is_replaced:
                threading.Event().wait()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        # `Stopped` begins the test's clean-up, which is not interrupted until the last attempt.
        if self._is_in_phase and self._is_stopping and not self._has_raised:
            self._has_raised = True
            raise Stopped
