"""Python's own private API, and where it keeps libraries. A test fails if one of them moves."""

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
# On Windows that list has the prefix too, which may hold the project.
PACKAGE_FOLDERS = tuple(os.path.join(folder, "") for folder in _SITES if folder != sys.prefix)
LIBRARY_FOLDERS = (os.path.join(sysconfig.get_path("stdlib"), ""), *PACKAGE_FOLDERS)
OUR_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
"""In an editable install it is in none of those."""
NOT_THE_USERS = (*LIBRARY_FOLDERS, OUR_FOLDER)


def interpreter_flags() -> list[str]:
    """What makes a new interpreter behave as this one does."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # That function knows only some of the -X options.
    extra = (name if value is True else f"{name}={value}" for name, value in sys._xoptions.items())
    return [*flags, *(f"-X{option}" for option in extra if option not in flags)]


def handled_exception(thread: int) -> BaseException | None:
    found = sys._current_exceptions().get(thread)
    return found[1] if isinstance(found, tuple) else found


def abandon_child_processes() -> None:
    """Makes that handler do nothing."""
    vars(multiprocessing.util)["_exiting"] = True


def set_on_a_builtin_class(cls: type, name: str, value: object) -> None:
    """Python refuses `setattr` there, and a subclass would not reach earlier imports."""
    gc.get_referents(vars(cls))[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def import_lock(name: str) -> object:
    """Gives the lock that lives for as long as this module is being imported, if it is."""
    reference = sys.modules["_frozen_importlib"]._module_locks.get(name)
    return reference and reference()


def leave_out_finalizers_of(package: str) -> None:
    """Keeps the exit from running those that the package has given to `weakref.finalize`."""
    for info in list(weakref.finalize._registry.values()):  # type: ignore[attr-defined]
        if str(getattr(info.func, "__module__", "")).partition(".")[0] == package:
            info.atexit = False


def finalize(one: object) -> None:
    """Runs its `__del__` as the collector would: once only, and with errors unraisable."""
    ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(one))


def exit_python(status: int) -> NoReturn:
    """As `sys.exit`, but from here, without unwinding the stack."""
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError


run_exit_handlers = atexit._run_exitfuncs
join_threads_for_good: Callable[[], None] = threading._shutdown  # type: ignore[attr-defined]
