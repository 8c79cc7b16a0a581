"""Repeats an action in a background thread that is stopped around each `os.fork`."""

import os
import queue
import threading
from collections.abc import Callable

# These are imported by name, since a test that forks may have mocked `os`.
from os import F_OK, access, getpid

from ..unpatched import Real

_INTERVAL = 0.05


class Ticker:
    """A thread that repeats an action. It ends before each fork, and starts again afterwards.

    Python warns about a fork while any other thread runs. With `-W error`, that warning would fail
    a test which passes without this plugin.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._owner: int | None = getpid()
        self._threads: list[tuple[threading.Event, int]] = []
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._stop, after_in_parent=self._start)

    def close(self) -> None:
        """Stops the thread for good."""
        self._owner = None
        self._stop()

    def _start(self) -> None:
        if self._owner == getpid():
            must_stop = threading.Event()
            ids = queue.SimpleQueue[int]()
            Real.start_thread(self._repeat, (must_stop, ids))
            self._threads.append((must_stop, ids.get()))

    def _repeat(self, must_stop: threading.Event, ids: "queue.SimpleQueue[int]") -> None:
        ids.put(threading.get_native_id())
        while not must_stop.wait(_INTERVAL):
            self._action()

    def _stop(self) -> None:
        while self._threads:
            must_stop, thread = self._threads.pop()
            must_stop.set()
            # Python's warning uses the kernel's count of threads, and the kernel lists a thread
            # for a moment after the thread's last line has run.
            while access(f"/proc/self/task/{thread}", F_OK):
                Real.sleep(0.001)
