"""The handle of an operation that runs in the background."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

Job = Callable[[], int | None]
"""A function that does an operation's work. The job of a receive returns the sender's rank."""


class ReferenceWork(dist.Work):
    """The handle of one operation, which completes when the operation's job has run."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._outputs = list(outputs)
        self._sender: int | None = None
        self._error: Exception | None = None
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._signal: Future[None] | None = None

    def run(self, job: Job) -> None:
        """Runs the job in this thread, and then marks the operation as complete."""
        try:
            # In this mode, both ordinary and inference tensors can be written to.
            with torch.inference_mode():
                self._sender = job()
        except Exception as error:
            self._error = error
        with self._lock:
            self._done.set()
            if self._signal is not None:
                # Callbacks may wait for further collectives, so they get a thread of their own.
                threading.Thread(target=self._signal.set_result, args=(None,)).start()

    def wait(self, timeout: timedelta | None = None) -> bool:
        # torch passes zero for "no limit".
        seconds = timeout.total_seconds() if timeout else None
        if not self._done.wait(seconds):
            raise dist.DistBackendError(f"wait timed out after {seconds} s")
        if self._signal is not None:
            with contextlib.suppress(Exception):
                self._signal.wait()
        self.result()
        return True

    def get_future(self) -> Future[list[Tensor]]:
        with self._lock:
            if self._signal is None:
                self._signal = Future()
                if self._done.is_set():
                    self._signal.set_result(None)
        # The error is raised in a callback, where C++ sees it. C++ would mistake an error from
        # `set_exception` for a value.
        return self._signal.then(lambda _: self.result())

    def result(self) -> list[Tensor]:
        if not self.is_completed():
            raise RuntimeError("the operation has not completed; wait for it first")
        if self._error:
            raise self._error
        return self._outputs

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def source_rank(self) -> int:
        if self._sender is None:
            raise RuntimeError("only a completed receive has a source rank")
        return self._sender

    _source_rank = source_rank
