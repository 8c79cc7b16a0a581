"""The private state of Python's process pools, as their workers and their owner see it.

The tests in tests/framework/adopt fail if Python changes that state.
"""

import gc
import multiprocessing.queues
import multiprocessing.util
import sys
import traceback
import types
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

_POOL = "multiprocessing.pool"
_EXECUTOR = "concurrent.futures.process"
_WORKER_LOOPS = {(_POOL, "worker"), (_EXECUTOR, "_process_worker"), (_EXECUTOR, "_sendback_result")}
_WAITING = ("multiprocessing.", "torch.multiprocessing", "concurrent.", "subprocess", "asyncio.")
_CALLED_WHILE_WAITING = ("threading", "selectors", "queue")


def watch_tasks(begin: Callable[[], None], end: Callable[[str], None]) -> None:
    """Has this worker of a pool call `begin` before each task, and `end` after it.

    `end` is called before the result is sent. It gets the traceback of a failure, or else an empty
    string.
    """
    queues: Any = multiprocessing.queues
    pickler = queues._ForkingPickler

    def is_for_the_loop() -> bool:
        """Tells whether the worker's loop called the queue that is now calling the pickler."""
        frame = sys._getframe(2).f_back
        return bool(frame and _place(frame) in _WORKER_LOOPS)

    def dumps(result: Any, *args: Any) -> Any:
        if is_for_the_loop():
            # A `Pool` sends a tuple, and an executor sends an object with an `exception`.
            is_well, value = result[2] if isinstance(result, tuple) else (True, None)
            error = getattr(result, "exception", None) if is_well else value
            end("" if error is None else str(getattr(error, "tb", error)).strip('\n"'))
        return pickler.dumps(result, *args)

    def loads(data: bytes) -> Any:
        if is_for_the_loop():
            begin()
        return pickler.loads(data)

    queues._ForkingPickler = types.SimpleNamespace(dumps=dumps, loads=loads)


def at_the_end_of_a_child(action: Callable[[], None]) -> None:
    """Runs `action` as this child of `multiprocessing` ends.

    `atexit` would not do, because a forked child runs no exit handlers.
    """
    multiprocessing.util.Finalize(None, action, exitpriority=100)


def when_a_child_raises(action: Callable[[], None]) -> None:
    """Runs `action` while this child of `multiprocessing` handles the exception that ends it.

    From Python 3.12.4, that exception is gone by the time that `at_the_end_of_a_child` acts.
    """
    print_exc = traceback.print_exc

    def telling(*args: Any, **kwargs: Any) -> None:
        if _place(sys._getframe(1)) == ("multiprocessing.process", "_bootstrap"):
            action()
        print_exc(*args, **kwargs)

    traceback.print_exc = telling


def open_tasks() -> int | None:
    """Returns how many tasks of this process's pools have no result yet, or None if unknown."""
    count = 0
    for frame in (one for top in sys._current_frames().values() for one in _outwards(top)):
        if _place(frame) == (_EXECUTOR, "run"):
            count += len(frame.f_locals["self"].pending_work_items)
        elif _place(frame) == (_POOL, "_handle_results"):
            for job in list(frame.f_locals["cache"].values()):
                if getattr(job, "_length", 0) is None:
                    return None
                is_lazy = hasattr(job, "_index")
                if is_lazy:
                    count += job._length - job._index - len(job._unsorted)
                else:
                    count += getattr(job, "_number_left", 1)
    return count


def pools_with(pids: Collection[int]) -> list[Any]:
    """Returns this process's `multiprocessing` pools that have a worker with one of these ids."""
    pool = getattr(sys.modules.get(_POOL), "Pool", None)
    pools = (one for one in gc.get_objects() if pool and pool in type(one).__mro__)
    workers = ((one, list(getattr(one, "_pool", ()))) for one in pools)
    return [one for one, some in workers if any(getattr(it, "pid", 0) in pids for it in some)]


def children() -> list[int]:
    """Returns the ids of the children that `multiprocessing` has started and not yet reaped."""
    return [one.pid for one in list(multiprocessing.process._children)]  # type: ignore[attr-defined]


def wait_of(thread: int) -> tuple[str, float] | None:
    """Returns the module in which a thread waits for other processes, and the wait's timeout.

    The module is the one that the thread's own code has called. The timeout is in seconds, and is
    infinite if the call has none. Returns None if the thread is in no such wait.
    """
    found = None
    seconds = float("inf")
    for frame in _outwards(sys._current_frames().get(thread)):
        module = _place(frame)[0]
        if module.startswith(_WAITING):
            found = module
        elif not module.startswith(_CALLED_WHILE_WAITING):
            break
        if "timeout" in frame.f_code.co_varnames:
            timeout = frame.f_locals.get("timeout")
            seconds = float(timeout) if isinstance(timeout, (int, float)) else float("inf")
    return (found, seconds) if found else None


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields a frame, and then each of its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def _place(frame: FrameType) -> tuple[str, str]:
    """Returns the names of a frame's module and function."""
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name
