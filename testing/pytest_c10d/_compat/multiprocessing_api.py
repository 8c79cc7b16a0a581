"""What it takes to give `torch.multiprocessing.start_processes` processes of another origin.

All of it is private to `multiprocessing` or torch. tests/framework/adopt fails if it moves.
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
    """One call of `start_processes`."""

    size: int
    method: str
    is_joined: bool
    """Its caller waits until the processes have ended."""


class Origin(Protocol):
    """Runs the processes of one call."""

    def add(self, pickled: bytes) -> tuple[int, int]:
        """Gives the process's index, and a descriptor that is readable once it has ended."""

    def pid(self, index: int) -> int: ...
    def status(self, index: int) -> int | None: ...


def intercept(origin_for: Callable[[Start], Origin | None], wait: Callable[..., Any]) -> None:
    """torch's own code still starts, joins and raises, so how it was imported does not matter."""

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
    """Arrives in the child as the start method's own kind of process."""

    def __init__(self, own: Any, origin: Origin, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._kind, self._origin = own.Process, origin
        self._name = self.name.replace(type(self).__name__, own.Process.__name__)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {key: value for key, value in vars(self).items() if key != "_origin"}
        return object.__new__, (state.pop("_kind"),), state

    def _Popen(self, process: Any) -> "_Popen":
        return _Popen(process, self._origin)


class _Popen:
    """What a `Process` asks about its child. Descriptors travel as a tensor's do."""

    DupFd = resource_sharer.DupFd if sys.platform != "win32" else None

    def __init__(self, process: Any, origin: Origin) -> None:
        self._origin = origin
        stream, (lifeline, self._held) = io.BytesIO(), connection.Pipe(duplex=False)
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
    """In the child, as a spawned one would. Gives its exit code.

    Under `elastic_launch`, `on_return` is called when the function has returned: the process
    then waits until all the others' have.
    """
    __tracebackhide__ = True
    stream, current = io.BytesIO(pickled), multiprocessing.current_process()
    vars(current)["_inheriting"] = True
    try:
        spawn.prepare(pickle.load(stream))
        process = pickle.load(stream)
        lifeline, _python.tracker._resource_tracker._fd = (
            one.detach() for one in pickle.load(stream)
        )
    finally:
        del vars(current)["_inheriting"]
    function, _, arguments, _ = process._args
    if getattr(function, "__module__", None) == _ELASTIC:
        for event in (one for one in arguments if hasattr(one, "is_set")):
            event.wait = functools.partial(_after, on_return, event.wait)
    return int(process._bootstrap(lifeline))
