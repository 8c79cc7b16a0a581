"""What a Python class needs, apart from the operations, to serve as a process group."""

import atexit
import functools
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .lanes import Lanes
from .transport import Transport
from .work import Job, ReferenceWork

_SECONDS_FOR_ABANDONED_WORK = 5


class GroupBase(dist.ProcessGroup):
    """A process group without operations. It registers the backend, runs jobs and shuts down."""

    supports_coalescing = supports_splitting = False
    device_type = "cpu"

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.timeout = timeout
        self.transport = Transport(store, rank, size)
        self._lanes = Lanes()
        self._names = {"backend": type(self).__name__, "group": "", "description": ""}
        self._is_open = True
        self._lent: deque[ReferenceWork] = deque(maxlen=16)
        self._collectives = 0
        self._batch: list[ReferenceWork] | None = None
        self._hooks: list[Callable[[ReferenceWork], None]] = []
        # A thread that is still inside torch when Python exits takes the process down.
        atexit.register(self.shutdown)

    @classmethod
    def register(cls, name: str) -> None:
        """Makes `init_process_group(name)` use this class."""

        def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> GroupBase:
            group = cls(store, rank, size, timeout)
            group._names["backend"] = name
            return group

        dist.Backend.register_backend(name, create, devices=[cls.device_type])

    def submit(
        self, job: Job, outputs: Sequence[Tensor], lane: Hashable = "collectives"
    ) -> ReferenceWork:
        """Runs a job in the background after its lane's earlier jobs, and returns its handle."""
        if not self._is_open:
            raise dist.DistBackendError("the group has been destroyed")
        work = ReferenceWork(outputs)
        # DDP's join hands the work that counts the ranks to C++ and drops it. C++ alone does not
        # keep the object's Python half alive, and a wait on the C++ half alone never ends.
        if [output.shape for output in outputs] == [(1,)]:
            self._lent.append(work)
        self._collectives += lane == "collectives"
        if self._batch is not None:
            self._batch.append(work)
        self._lanes.add(lane, functools.partial(work.run, job))
        for hook in self._hooks:
            self._lanes.add(lane, functools.partial(hook, work))
        return work

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout

    def shutdown(self) -> None:
        """Finishes the started operations, as long as the peers keep up, and frees the group."""
        self._close(_SECONDS_FOR_ABANDONED_WORK)

    def abort(self) -> None:
        """Fails every operation that waits for a peer, and frees the group."""
        self._close(0)

    def _close(self, patience: float) -> None:
        self.transport.hurry(patience)
        if self._is_open:
            self._is_open = False
            self._lanes.join()
            self.transport.leave()
            self._lent.clear()
            atexit.unregister(self.shutdown)

    def _get_backend(self, device: torch.device) -> Any:
        """Returns this group in place of an inner backend.

        torch asks the inner backend about optional features.
        """
        if device.type != self.device_type:
            raise RuntimeError(f"no backend for {device.type} tensors")
        return self

    # Optional interfaces, which torch calls from Python.

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> ReferenceWork:
        works, self._batch = self._batch or [], None

        def job() -> None:
            for work in works:
                work.wait()

        whole = ReferenceWork([])
        self._lanes.add("batches", functools.partial(whole.run, job))
        return whole

    def _enable_collectives_timing(self) -> None:
        """Does nothing, because the handle that a completion hook gets has no times."""

    def _register_on_completion_hook(self, hook: Callable[[Any], None]) -> None:
        self._hooks.append(hook)

    def _wait_for_pending_works(self) -> None:
        self._lanes.join()

    # Functional collectives and DeviceMesh find a group by its name. torch keeps the name in the
    # group's inner backend, which would also serve any call that this class forgot. Keeping the
    # names here avoids an inner backend. C++ calls these methods, hence their spelling.

    def getBackendName(self) -> str:
        return self._names["backend"]

    def getGroupName(self) -> str:
        return self._names["group"]

    def setGroupName(self, name: str) -> None:
        self._names["group"] = name

    def getGroupDesc(self) -> str:
        return self._names["description"]

    def setGroupDesc(self, description: str) -> None:
        self._names["description"] = description
