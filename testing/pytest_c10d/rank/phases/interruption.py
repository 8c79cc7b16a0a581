"""Gets a rank's main thread out of a phase that the controller has given up on."""

import _thread
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from ...unpatched import Real

# One that programs seldom handle, and that does no harm if a test has reset it.
if sys.platform == "win32":
    _SIGNAL = signal.SIGBREAK
else:
    _SIGNAL = signal.SIGURG
_ATTEMPT_SECONDS = (0.1, 0.7, 0.2)


class Stopped(BaseException):
    """Raised in the test. Not a KeyboardInterrupt, after which unittest skips `tearDown`."""


class Interrupter:
    """Raises `Stopped` in the main thread, in which it must be made."""

    def __init__(self) -> None:
        self.main = Real.thread_id()
        self._is_in_phase = self._is_stopping = self._is_replaced = self._has_raised = False
        self._is_back = threading.Event()
        self._lock = threading.Lock()
        signal.signal(_SIGNAL, self._on_signal)

    def run(self, action: Callable[[], object]) -> None:
        __tracebackhide__ = True
        self._is_in_phase = True
        try:
            action()
        finally:
            self._is_in_phase = False

    def expect_stop(self) -> None:
        self._is_back.clear()
        self._is_stopping, self._has_raised = True, False

    def interrupt(self, free: Callable[[], None]) -> bool:
        """From another thread. True if the main thread is stuck in C, so the caller takes over.

        `free` is a cruder way to end a wait in C.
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
        """The main thread calls this between phases. It never returns once it was replaced."""
        if self._is_stopping and Real.thread_id() == self.main:
            with self._lock:
                self._is_stopping = False
                self._is_back.set()
            if self._is_replaced:
                threading.Event().wait()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        # The clean-up that this begins is left alone until the last attempt.
        if self._is_in_phase and self._is_stopping and not self._has_raised:
            self._has_raised = True
            raise Stopped
