"""Lets a forked program's exit leave out the C++ destructors that torch registered as it loaded.

They only unregister torch's operators, which takes as long as all the rest of the exit. The C
library runs exit handlers last to first, so all that were registered later have run by then. There
the process stops itself. Its template ends it, unless it has a thread that they could crash.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from .. import gc_pause
from .._compat import patches

_HARMLESS = b"c10d-harmless"
"""The name of a thread that uses no operator."""
_is_marked = False


def mark(_: object) -> None:
    """In the template, just after torch has loaded."""
    global _is_marked
    if sys.platform == "linux":
        library, _is_marked = ctypes.CDLL(None), True
        # Unlike SIGSTOP, it can be ignored: by the template, and by the children of a rank.
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        library["__cxa_atexit"](library["raise"], ctypes.c_void_p(signal.SIGTTOU), None)
        library["__cxa_atexit"](library.fflush, None, None)
        patches.around_preparing_the_profiler(_starting_harmless_threads)


@contextlib.contextmanager
def _starting_harmless_threads() -> Iterator[None]:
    """A new thread takes the name of the one that starts it."""
    own = _rename(threading.get_native_id(), _HARMLESS)
    try:
        yield
    finally:
        _rename(threading.get_native_id(), own)


def _rename(thread: int, name: bytes) -> bytes:
    """Gives its old name. Where the system refuses, the destructors simply run."""
    old, file = b"", Path(f"/proc/self/task/{thread}/comm")
    with contextlib.suppress(OSError):
        old = file.read_bytes().strip()
        file.write_bytes(name)
    return old


def stop_before_them() -> None:
    """In a rank whose status is to be 0."""
    if _is_marked:
        for thread in gc_pause.repeating:
            _rename(thread, _HARMLESS)
        signal.signal(signal.SIGTTOU, signal.SIG_DFL)


def end_or_continue(pid: int, stopped_by: int) -> bool:
    """In the template, for a rank that has stopped. True if it was ended, in place of exiting."""
    if not (_is_marked and stopped_by == signal.SIGTTOU):
        return False
    names = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((thread / "comm").read_bytes().strip())
    is_alone = len(names) - names.count(_HARMLESS) == 1
    os.kill(pid, signal.SIGKILL if is_alone else signal.SIGCONT)
    return is_alone
