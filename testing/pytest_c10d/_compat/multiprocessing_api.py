"""Lets `torch.multiprocessing.start_processes` run on processes that this plugin supplies.

Everything used here is private to `multiprocessing` or torch. The tests in tests/framework/adopt
fail if any of it moves.
"""

import contextlib
import functools
import importlib
import io
import multiprocessing
import os
import pickle
import signal
import sys
import types
from collections.abc import Callable
from multiprocessing import connection, context, reduction, resource_sharer, resource_tracker, spawn
from typing import Any, NamedTuple, Protocol

from . import patches

_ELASTIC = "torch.distributed.elastic.multiprocessing.api"
_python: Any = types.SimpleNamespace(context=context, tracker=resource_tracker)


class Start(NamedTuple):
    """What one call of `start_processes` asks for."""

    size: int
    method: str
    is_joined: bool
    """Whether the caller waits until the processes have ended."""


class Origin(Protocol):
    """The supplier of the processes for one call of `start_processes`."""

    def add(self, pickled: bytes) -> tuple[int, int]:
        """Adds a process that is to run a pickled `Process`.

        Returns the process's index, and a descriptor that becomes readable once it has ended.
        """

    def pid(self, index: int) -> int: ...
    def status(self, index: int) -> int | None: ...


def intercept(origin_for: Callable[[Start], Origin | None], wait: Callable[..., Any]) -> None:
    """Has `start_processes` get its processes from `origin_for`, and wait for them with `wait`.

    If `origin_for` returns None, the processes start as usual. torch's own code still starts, joins
    and raises, so it does not matter how the caller imported `start_processes`.
    """

    def get_context(method: str) -> Any:
        caller = sys._getframe(1)
        is_elastic = bool(caller.f_back and caller.f_back.f_globals.get("__name__") == _ELASTIC)
        own: Any = multiprocessing.get_context(method)
        given = caller.f_locals
        start = Start(given["nprocs"], own.get_start_method(), bool(given["join"]) or is_elastic)
        if (origin := origin_for(start)) is None:
            return own

        def make(**arguments: Any) -> Any:
            return _Process(own, origin, **arguments)

        return types.SimpleNamespace(Process=make)

    module = importlib.import_module("torch.multiprocessing.spawn")
    ours = types.SimpleNamespace(
        get_context=get_context, connection=types.SimpleNamespace(wait=wait)
    )
    patches.replace(module, "multiprocessing", lambda _: ours)


class _Process(multiprocessing.process.BaseProcess):
    """A `Process` that an `Origin` runs. The child unpickles it as the start method's own class."""

    def __init__(self, own: Any, origin: Origin, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._kind = own.Process
        self._origin = origin
        self._name = self.name.replace(type(self).__name__, own.Process.__name__)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {key: value for key, value in vars(self).items() if key != "_origin"}
        return object.__new__, (state.pop("_kind"),), state

    def _Popen(self, process: Any) -> "_Popen":
        return _Popen(process, self._origin)


class _Popen:
    """The object that a `Process` asks about its child.

    File descriptors reach the child as those of a shared tensor do, by the resource sharer.
    """

    DupFd = resource_sharer.DupFd if sys.platform != "win32" else None

    def __init__(self, process: Any, origin: Origin) -> None:
        self._origin = origin
        stream = io.BytesIO()
        lifeline, self._held = connection.Pipe(duplex=False)
        _python.context.set_spawning_popen(self)
        try:
            reduction.dump(spawn.get_preparation_data(process.name), stream)
            reduction.dump(process, stream)
            shared = (lifeline.fileno(), resource_tracker.getfd())
            reduction.dump([_python.context.reduction.DupFd(one) for one in shared], stream)
        finally:
            _python.context.set_spawning_popen(None)
            lifeline.close()
        self._index, self.sentinel = origin.add(stream.getvalue())
        self.close = multiprocessing.util.Finalize(self, os.close, (self.sentinel,))

    def duplicate_for_child(self, descriptor: int) -> int:
        return descriptor

    @property
    def pid(self) -> int:
        return self._origin.pid(self._index)

    def poll(self, flag: int = 0) -> int | None:
        return self._origin.status(self._index)

    def wait(self, timeout: float | None = None) -> int | None:
        connection.wait([self.sentinel], timeout)
        return self.poll()

    def _signal(self, name: str) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.Signals[name])

    terminate = functools.partialmethod(_signal, "SIGTERM")
    kill = functools.partialmethod(_signal, "SIGKILL")
    interrupt = functools.partialmethod(_signal, "SIGINT")


def _after(first: Callable[[], object], then: Callable[[], object]) -> object:
    first()
    return then()


def run_process(pickled: bytes, on_return: Callable[[], object]) -> int:
    """Runs a pickled `Process` here, as a spawned child would, and returns its exit code.

    Under `elastic_launch`, `on_return` is called when the user's function has returned, because the
    process then waits until the function has returned in all the other processes.
    """
    __tracebackhide__ = True
    stream = io.BytesIO(pickled)
    current = multiprocessing.current_process()
    vars(current)["_inheriting"] = True
    try:
        spawn.prepare(pickle.load(stream))
        process = pickle.load(stream)
        lifeline, tracker = (one.detach() for one in pickle.load(stream))
        _python.tracker._resource_tracker._fd = tracker
    finally:
        del vars(current)["_inheriting"]
    function, _, arguments, _ = process._args
    if getattr(function, "__module__", None) == _ELASTIC:
        for event in (one for one in arguments if hasattr(one, "is_set")):
            event.wait = functools.partial(_after, on_return, event.wait)
    return int(process._bootstrap(lifeline))
