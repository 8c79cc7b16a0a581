"""The two ends of a rank: Python's own, and a quick one that does not free torch."""

import contextlib
import ctypes
import gc
import io
import sys
import types
import warnings
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from .._compat import python_api
from ..unpatched import Real

_STILL_IN_USE = (Connection, types.GeneratorType)
"""Another thread reads the channel, and generators hold pytest's hooks that are under way."""


def save_coverage() -> None:
    """Saves it now, since pytest-cov leaves that to a report which a rank does not make."""
    coverage = sys.modules.get("coverage")
    if coverage and (current := coverage.Coverage.current()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            current.stop()
            current.save()


def wind_up() -> None:
    """Does what Python does between a program's last line and the freeing of its objects."""
    __tracebackhide__ = True
    python_api.join_threads_for_good()
    python_api.run_exit_handlers()


def end_as_python(status: int) -> NoReturn:
    # The server has frozen its objects, and those may hold some of this rank's.
    gc.unfreeze()
    python_api.exit_python(status)


def leave_out_the_servers_destructors() -> None:
    """Has C's `exit` stop after the handlers that are registered from now on, and a flush.

    The earlier ones are torch's, and take as long as all the rest of a fresh rank.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        # They run last to first.
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def end_quickly(status: int, *, is_sound: bool) -> NoReturn:
    """Saves what Python's exit would, and spares the second that it takes to free torch.

    Unless the rank `is_sound`, a thread, a child or a group may be stuck, and is not waited for.
    """
    # torch's only unregister its operators.
    python_api.leave_out_finalizers_of("torch")
    if is_sound:
        wind_up()
    else:
        python_api.abandon_child_processes()
        python_api.run_exit_handlers()
    _finalize_what_is_left()
    if sys.platform != "win32":
        # With the GIL, since C++ destructors find Python alive and free their Python objects.
        libc = ctypes.PyDLL(None)
        libc.fflush(None)
        if is_sound:
            _empty_the_users_modules()
            libc.exit(status)
    Real.exit(status)


def _finalize_what_is_left() -> None:
    """Goes from the newest object to the oldest, since a newer one may write to an older."""
    files = []
    for one in reversed(gc.get_objects()):
        if issubclass(type(one), io.IOBase):
            files.append(one)
        elif hasattr(type(one), "__del__") and not issubclass(type(one), _STILL_IN_USE):
            python_api.finalize(one)
    # Files such as gzip's write their last bytes to another file, and only as they close.
    wrappers = [file for file in files if type(file).__module__ != "_io"]
    for action, some in (("flush", files), ("close", wrappers), ("flush", files)):
        for file in some:
            with contextlib.suppress(Exception):
                getattr(file, action)()


def _empty_the_users_modules() -> None:
    """Frees their globals as Python would, which runs the destructors of C++ objects."""
    for module in list(sys.modules.values()):
        names: dict[str, Any] = getattr(module, "__dict__", {})
        if (path := names.get("__file__")) and not path.startswith(python_api.NOT_THE_USERS):
            names.clear()
    gc.collect()
