"""Background threads that exist only while there is work for them."""

import threading
from collections import deque
from collections.abc import Callable, Hashable


class Lanes:
    """Runs the jobs of one lane in order, and different lanes side by side."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[Callable[[], None]]] = {}
        self._threads: list[threading.Thread] = []

    def add(self, lane: Hashable, job: Callable[[], None]) -> None:
        """Queues a job in a lane, and starts a thread for the lane if it has none."""
        with self._lock:
            if lane in self._queues:
                self._queues[lane].append(job)
                return
            self._queues[lane] = deque([job])
            thread = threading.Thread(
                target=self._drain, args=(lane,), name="c10d-reference", daemon=True
            )
            thread.start()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def join(self) -> None:
        """Waits for the jobs that have been added."""
        for thread in self._threads:
            thread.join()

    def _drain(self, lane: Hashable) -> None:
        while job := self._next(lane):
            job()

    def _next(self, lane: Hashable) -> Callable[[], None] | None:
        with self._lock:
            if self._queues[lane]:
                return self._queues[lane].popleft()
            del self._queues[lane]
            return None
