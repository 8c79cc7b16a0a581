"""Pretend streams and events. Work is done as it is issued, so they have nothing to order."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from . import errors, gpus, places

_numbers = itertools.count()
_defaults: dict[int, "Stream"] = {}
_thread = threading.local()


class Event:
    """A pretend CUDA event, which only remembers when it was recorded, for `elapsed_time`."""

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._is_timing = enable_timing
        self._time: float | None = None

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        __tracebackhide__ = True
        if self._time is None or end_event._time is None or not self._is_timing:
            text = "Both events must be created with enable_timing=True, and be recorded"
            raise errors.as_on_gpus(text, ValueError)
        return (end_event._time - self._time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def ipc_handle(self) -> None:
        errors.refuse("torch.cuda.Event.ipc_handle")


class Stream:
    """A pretend stream of one GPU. Inside a `with` block, it is that GPU's current stream."""

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        __tracebackhide__ = True
        self.device = places.gpu(device).device
        self.device_index = self.device.index
        self.priority = priority
        self.stream_id = self.cuda_stream = next(_numbers)
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> "Stream":
        self._entered.append(using(self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def synchronize(self) -> None:
        pass


def default(device: Any = None) -> Stream:
    """Returns a GPU's default stream."""
    __tracebackhide__ = True
    index = gpus.index_of(device)
    return _defaults.get(index) or _defaults.setdefault(index, Stream(index))


def current(device: Any = None) -> Stream:
    """Returns this thread's current stream on a GPU."""
    __tracebackhide__ = True
    return vars(_thread).get(str(gpus.index_of(device))) or default(device)


def select(stream: Stream | None) -> None:
    """Makes a stream and its GPU the current ones of this thread. None changes nothing."""
    if stream:
        gpus.select(stream.device)
        setattr(_thread, str(stream.device_index), stream)


@contextlib.contextmanager
def using(stream: Stream | None) -> Iterator[None]:
    """Selects a stream for a `with` block, and then restores the earlier streams and GPU."""
    earlier = [current(stream.device), current()] if stream else []
    select(stream)
    try:
        yield
    finally:
        for one in earlier:
            select(one)


class OnDevice:
    """A context in which a GPU is the current one, as with `torch.cuda.device`.

    A negative index leaves the current GPU as it is.
    """

    def __init__(self, device: Any) -> None:
        __tracebackhide__ = True
        if isinstance(device, torch.Tensor):
            index = places.of(device).index
            device = -1 if index is None else index
        self.idx = device if type(device) is int else gpus.index_of(device)

    def __enter__(self) -> None:
        __tracebackhide__ = True
        self._earlier = gpus.current()
        gpus.select(self.idx)

    def __exit__(self, *error: object) -> None:
        gpus.select(self._earlier if self.idx >= 0 else -1)
