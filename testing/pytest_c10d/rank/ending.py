"""Ends a rank's process: either by Python's own exit, or by a quick exit that does not free torch.

Python's own exit waits for threads, runs the exit handlers, and frees every object. Freeing torch
takes about a second, which a fresh rank would pay for each test. And after a failure the exit may
never finish, since a thread or a group may be stuck. But a test can tell if the exit is just left
out: a file that it left open loses its last bytes, and a crash in a destructor goes unseen.

So a rank ends in one of three ways. `Service.end`, in `control/service.py`, chooses:

- `end_as_python` is Python's own exit. It is for a kept rank, a spawned rank or an adopted
  program that has ended well.
- `end_quickly(is_sound=True)` is for a fresh rank that was forked and has ended well. It does by
  hand those parts of Python's exit that the user's code could notice.
- `end_quickly(is_sound=False)` is for a rank in which something may be stuck. It saves what it
  can, and waits for no thread or child.

The quick exit has these steps, in Python's order. Those with a star need a sound rank:

1. Wait for the threads. (*)
2. Run the exit handlers, except torch's finalizers.
3. Call `__del__` on the objects that are left, and flush the files.
4. Flush C's streams.
5. Clear the globals of the user's modules, which runs their C++ objects' destructors. (*)
6. Call C's `exit`, which runs the destructors of C++ libraries. (*) Otherwise call `os._exit`.

Step 6 would still run torch's C++ destructors, unless the rank has called
`leave_out_the_servers_destructors` as it started. Windows leaves out steps 4 to 6, and just exits.
"""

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
"""The types whose objects must not be finalized. Another thread reads the channel's connection, and
generators hold those of pytest's hooks that are under way."""


def save_coverage() -> None:
    """Saves the coverage data now, since pytest-cov leaves that to a report which no rank makes."""
    coverage = sys.modules.get("coverage")
    if coverage and (current := coverage.Coverage.current()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            current.stop()
            current.save()


def wind_up() -> None:
    """Waits for threads and runs the exit handlers, as Python does after a program's last line."""
    __tracebackhide__ = True
    python_api.join_threads_for_good()
    python_api.run_exit_handlers()


def end_as_python(status: int) -> NoReturn:
    """Ends the process by Python's own exit, without unwinding the stack."""
    # The fork server has hidden its objects from the collector, and they may hold this rank's.
    gc.unfreeze()
    python_api.exit_python(status)


def leave_out_the_servers_destructors() -> None:
    """Makes C's `exit` skip the handlers that this process has inherited from its fork server.

    `exit` will run the handlers that are registered from now on, flush C's streams, and stop. The
    inherited handlers are torch's, and take as long as all the rest of a fresh rank's life.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        # Handlers run from the last registered to the first, so the flush comes before `_exit`.
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def end_quickly(status: int, *, is_sound: bool) -> NoReturn:
    """Ends the process without freeing torch, but saves all that Python's exit would save.

    If `is_sound` is false, a thread, a child or a group may be stuck, and none is waited for.
    """
    # torch's finalizers only unregister its operators.
    python_api.leave_out_finalizers_of("torch")
    if is_sound:
        wind_up()
    else:
        python_api.abandon_child_processes()
        python_api.run_exit_handlers()
    _finalize_what_is_left()
    if sys.platform != "win32":
        # PyDLL keeps the GIL. C++ destructors need it, since they find Python still alive and free
        # their Python objects.
        libc = ctypes.PyDLL(None)
        libc.fflush(None)
        if is_sound:
            _empty_the_users_modules()
            libc.exit(status)
    Real.exit(status)


def _finalize_what_is_left() -> None:
    """Calls `__del__` on the objects that are still alive, and flushes the open files."""
    files = []
    for one in holders_first([one for one in gc.get_objects() if hasattr(type(one), "__del__")]):
        if issubclass(type(one), io.IOBase):
            files.append(one)
        elif not issubclass(type(one), _STILL_IN_USE):
            python_api.finalize(one)
    # Files such as gzip's write their last bytes to another file, and only as they close.
    wrappers = [file for file in files if type(file).__module__ != "_io"]
    for action, some in (("flush", files), ("close", wrappers), ("flush", files)):
        for file in some:
            with contextlib.suppress(Exception):
                getattr(file, action)()


def holders_first(objects: list[object]) -> list[object]:
    """Orders objects so that each comes before those that it holds, as Python would free them.

    A holder may still write to what it holds as it ends, as a gzip file does to the file below it.
    """
    unvisited = {id(one) for one in objects}
    held_first = []
    # A depth-first walk, which meets each object once before its parts and once after them.
    stack = [(one, False) for one in reversed(objects)]
    while stack:
        one, is_after_its_parts = stack.pop()
        if is_after_its_parts:
            held_first.append(one)
        elif id(one) in unvisited:
            unvisited.remove(id(one))
            stack.append((one, True))
            stack += [(part, False) for part in _parts_of(one)]
    return held_first[::-1]


def _parts_of(one: object) -> list[object]:
    """Returns an object's attributes, and the items of those that are plain containers."""
    parts = level = gc.get_referents(one)
    # The first container may be the object's `__dict__`.
    for _ in range(2):
        level = gc.get_referents(*(part for part in level if type(part) in (dict, list, tuple)))
        parts = parts + level
    return parts


def _empty_the_users_modules() -> None:
    """Frees the globals of the user's modules, which runs the destructors of their C++ objects."""
    for module in list(sys.modules.values()):
        names: dict[str, Any] = getattr(module, "__dict__", {})
        if (path := names.get("__file__")) and not path.startswith(python_api.NOT_THE_USERS):
            names.clear()
    gc.collect()
