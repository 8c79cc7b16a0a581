"""Lets a forked program's exit leave out the C++ destructors that torch registered as it loaded.

They only unregister torch's operators, which takes three times as long as the rest of the exit. The
C library runs exit handlers last to first, so all that were registered later have run by then.
"""

import ctypes
import signal
import sys

STATUS = -63
"""What the template sees of a process that has exited with 0 in this way: a real-time signal."""
_is_marked = False


def mark(_: object) -> None:
    """In the template, just after torch has loaded."""
    global _is_marked
    if sys.platform == "linux":
        library, _is_marked = ctypes.CDLL(None), True
        signal.signal(-STATUS, signal.SIG_IGN)
        library["__cxa_atexit"](library["raise"], ctypes.c_void_p(-STATUS), None)
        library["__cxa_atexit"](library.fflush, None, None)


def leave_out() -> None:
    """Only if no thread is left that they could crash, and the status is to be 0."""
    if _is_marked:
        signal.signal(-STATUS, signal.SIG_DFL)
