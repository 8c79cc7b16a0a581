"""Python's process pools, from inside and outside. tests/framework/adopt fails if they change."""

import gc
import multiprocessing.queues
import multiprocessing.util
import sys
import types
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

_POOL, _EXECUTOR = "multiprocessing.pool", "concurrent.futures.process"
_WORKER_LOOPS = {(_POOL, "worker"), (_EXECUTOR, "_process_worker"), (_EXECUTOR, "_sendback_result")}
_WAITING = ("multiprocessing.", "torch.multiprocessing", "concurrent.", "subprocess", "asyncio.")
_BELOW_THOSE = ("threading", "selectors", "queue")


def watch_tasks(begin: Callable[[], None], end: Callable[[str], None]) -> None:
    """In a pool's worker. `end` comes before the result is sent, and gets a failure's traceback."""
    queues: Any = multiprocessing.queues
    pickler = queues._ForkingPickler

    def is_for_the_loop() -> bool:
        """The loop calls a queue, which calls the pickler."""
        frame = sys._getframe(2).f_back
        return bool(frame and _place(frame) in _WORKER_LOOPS)

    def dumps(result: Any, *args: Any) -> Any:
        if is_for_the_loop():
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
    """A forked child of `multiprocessing` runs no exit handlers."""
    multiprocessing.util.Finalize(None, action, exitpriority=100)


def open_tasks() -> int | None:
    """How many tasks of this process's pools have no result yet. None if that is not known."""
    count = 0
    for frame in (one for top in sys._current_frames().values() for one in _outwards(top)):
        if _place(frame) == (_EXECUTOR, "run"):
            count += len(frame.f_locals["self"].pending_work_items)
        elif _place(frame) == (_POOL, "_handle_results"):
            for job in list(frame.f_locals["cache"].values()):
                if getattr(job, "_length", 0) is None:
                    return None
                is_lazy = hasattr(job, "_index")
                count += (
                    job._length - job._index - len(job._unsorted)
                    if is_lazy
                    else getattr(job, "_number_left", 1)
                )
    return count


def pools_with(pids: Collection[int]) -> list[Any]:
    """This process's `multiprocessing` pools that have one of these workers."""
    pool = getattr(sys.modules.get(_POOL), "Pool", None)
    pools = (one for one in gc.get_objects() if pool and pool in type(one).__mro__)
    workers = ((one, list(getattr(one, "_pool", ()))) for one in pools)
    return [one for one, some in workers if any(getattr(it, "pid", 0) in pids for it in some)]


def children() -> list[int]:
    """The ids of the processes that `multiprocessing` has started here, and not yet reaped."""
    return [one.pid for one in list(multiprocessing.process._children)]  # type: ignore[attr-defined]


def wait_of(thread: int) -> tuple[str, float] | None:
    """If a thread waits for other processes: the module that it has called, and for how long."""
    found, seconds = None, float("inf")
    for frame in _outwards(sys._current_frames().get(thread)):
        if not (module := _place(frame)[0]).startswith((*_WAITING, *_BELOW_THOSE)):
            break
        found = module if module.startswith(_WAITING) else found
        if "timeout" in frame.f_code.co_varnames:
            timeout = frame.f_locals.get("timeout")
            seconds = float(timeout) if isinstance(timeout, (int, float)) else float("inf")
    return (found, seconds) if found else None


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _place(frame: FrameType) -> tuple[str, str]:
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name
