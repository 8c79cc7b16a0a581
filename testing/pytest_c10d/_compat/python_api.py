"""The uses of Python's private API, and the folders in which Python keeps libraries.

A test fails if Python moves one of these names or folders.
"""

import atexit
import ctypes
import gc
import multiprocessing.util
import os
import site
import subprocess
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable
from typing import NoReturn

_SITES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))
# On Windows the site folders include `sys.prefix`, which may hold the project.
PACKAGE_FOLDERS = tuple(os.path.join(folder, "") for folder in _SITES if folder != sys.prefix)
LIBRARY_FOLDERS = (os.path.join(sysconfig.get_path("stdlib"), ""), *PACKAGE_FOLDERS)
OUR_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
"""This package's folder. In an editable install it is in none of the library folders."""
NOT_THE_USERS = (*LIBRARY_FOLDERS, OUR_FOLDER)


def interpreter_flags() -> list[str]:
    """Returns the command-line flags that make a new interpreter behave as this one does."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # `subprocess` knows only some of the -X options.
    extra = (name if value is True else f"{name}={value}" for name, value in sys._xoptions.items())
    return [*flags, *(f"-X{option}" for option in extra if option not in flags)]


def handled_exception(thread: int) -> BaseException | None:
    """Returns the exception that a thread is handling, or None if it is handling none."""
    found = sys._current_exceptions().get(thread)
    return found[1] if isinstance(found, tuple) else found


def abandon_child_processes() -> None:
    """Turns off the exit handler of `multiprocessing`, which would wait for child processes."""
    vars(multiprocessing.util)["_exiting"] = True


def set_on_a_builtin_class(cls: type, name: str, value: object) -> None:
    """Sets an attribute of a built-in class, on which Python refuses `setattr`.

    A subclass would not do, because it would not reach code that has already imported the class.
    """
    gc.get_referents(vars(cls))[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def import_lock(name: str) -> object:
    """Returns the lock that lives for as long as the named module is being imported, or None."""
    reference = sys.modules["_frozen_importlib"]._module_locks.get(name)
    return reference and reference()


def leave_out_finalizers_of(package: str) -> None:
    """Keeps the callbacks that a package has given to `weakref.finalize` from running at exit."""
    for info in list(weakref.finalize._registry.values()):  # type: ignore[attr-defined]
        if str(getattr(info.func, "__module__", "")).partition(".")[0] == package:
            info.atexit = False


def finalize(one: object) -> None:
    """Runs an object's `__del__` as the garbage collector would.

    The method runs only once, and its errors go to `sys.unraisablehook`.
    """
    ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(one))


def exit_python(status: int) -> NoReturn:
    """Ends the interpreter as `sys.exit` would, but without unwinding the stack."""
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError


run_exit_handlers = atexit._run_exitfuncs
join_threads_for_good: Callable[[], None] = threading._shutdown  # type: ignore[attr-defined]
