"""NCCL's order on top of gloo: a group's collectives complete in the order of their calls."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import places

_NO_LIMIT = timedelta(0)
_all: "weakref.WeakSet[Queue]" = weakref.WeakSet()


class Handle(dist.Work):
    """The handle of a call that consists of gloo's calls, and then a last step on this rank."""

    def __init__(
        self,
        parts: Sequence[dist.Work],
        finish: Callable[[], object] | None = None,
        outputs: Sequence[torch.Tensor] = (),
    ) -> None:
        super().__init__()
        self._parts = collections.deque(parts)
        self._finish = finish
        self._outputs = list(outputs)
        self._waiting = threading.Lock()
        self._finishing = threading.Lock()

    def complete(self, timeout: timedelta = _NO_LIMIT) -> None:
        """Waits for gloo's calls and runs the last step. Earlier collectives are not awaited."""
        __tracebackhide__ = True
        with self._waiting:
            # Each part is waited for only once, since gloo would wait for a second message.
            while self._parts:
                complete(self._parts[0], timeout)
                self._parts.popleft()
        self._finish_once()

    def _finish_once(self) -> None:
        with self._finishing, unseen():
            finish = self._finish
            self._finish = None
            if finish:
                finish()

    def is_done(self) -> bool:
        """Tells whether gloo's calls have ended, and if so runs the last step."""
        if is_done := all(map(_is_done, list(self._parts))):
            self.complete()
        return is_done

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        __tracebackhide__ = True
        complete_those_ahead(self, timeout)
        self.complete(timeout or _NO_LIMIT)
        return True

    def is_completed(self) -> bool:
        return self.is_done()

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> Any:
        def outputs(every: Any) -> list[torch.Tensor]:
            for future in every.value():
                # Asking for the value raises the error of a call that has failed.
                future.value()
            # `complete` would block here, since gloo lets a wait end only after this callback has
            # returned.
            self._finish_once()
            return self._outputs

        futures = [dist.Work.get_future(part) for part in list(self._parts)]
        return torch.futures.collect_all(futures).then(outputs)


class Transfer(Handle):
    """The handle of a send or a receive.

    gloo's own handle completes only once it is waited for, so `is_completed` starts a thread that
    waits.
    """

    _waiter: threading.Thread | None = None

    def is_done(self) -> bool:
        return not self._parts

    def is_completed(self) -> bool:
        if self._waiter is None and self._parts:
            self._waiter = threading.Thread(target=self.complete, daemon=True)
            self._waiter.start()
        return self.is_done()

    def get_future(self) -> Any:
        self.complete()
        return super().get_future()


class Queue:
    """The calls of one group that are in flight."""

    def __init__(self) -> None:
        self.collectives: dict[dist.Work, set[int]] = {}
        """The handle of each collective, in order, with the ids of the storages that it uses."""
        self.transfers: list[Transfer] = []
        """The handles of sends and receives, which are held here to keep the calls going.

        NCCL goes on with a call whose handle is dropped, and gloo would not.
        """
        _all.add(self)

    def make_way_for(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        """Completes the collectives that use these tensors' storages, and returns the storage ids.

        NCCL would run a new call after those collectives, and gloo would run it beside them.
        """
        __tracebackhide__ = True
        storages = {id(places.holder(tensor)) for tensor in tensors}
        self.transfers = [one for one in self.transfers if not one.is_done()]
        for work, used in list(self.collectives.items()):
            if used & storages:
                complete(work)
            if _is_done(work):
                self.collectives.pop(work, None)
        return storages


def complete(work: dist.Work, timeout: timedelta = _NO_LIMIT) -> None:
    """Waits for a call without telling the tracer, which the program's own wait would do."""
    __tracebackhide__ = True
    if isinstance(work, Handle):
        work.complete(timeout)
    else:
        dist.Work.wait(work, timeout)


def complete_those_ahead(work: dist.Work, timeout: timedelta | None = None) -> None:
    """Waits for the collectives that were issued before `work` on the same group."""
    __tracebackhide__ = True
    for queue in [queue for queue in _all if work in queue.collectives]:
        for earlier in list(queue.collectives):
            queue.collectives.pop(earlier, None)
            if earlier is work:
                break
            complete(earlier, timeout or _NO_LIMIT)


def wait_for_all() -> None:
    """Waits for every call that is in flight, in all groups."""
    __tracebackhide__ = True
    for queue in list(_all):
        for work in (*queue.collectives, *queue.transfers):
            work.wait()


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hides the backend's own work from modes and from autograd."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
        yield


def _is_done(work: dist.Work) -> bool:
    return work.is_done() if isinstance(work, Handle) else dist.Work.is_completed(work)
