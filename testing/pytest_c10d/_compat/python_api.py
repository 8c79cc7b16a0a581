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
import warnings
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

_HAS_GC = 1 << 14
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


def dismiss_idle_threads() -> None:
    """As the interpreter does before it joins threads: this ends those of executors."""
    for handler in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        handler()


def print_warnings() -> None:
    """Undoes `catch_warnings(record=True)`."""
    vars(warnings)["_showwarnmsg_impl"] = _print_warning


def finalizers() -> dict[Any, Any]:
    """The live ones of `weakref.finalize`, oldest first, each with its function."""
    registry = weakref.finalize._registry  # type: ignore[attr-defined]
    return {finalizer: info.func for finalizer, info in list(registry.items())}


def forget_child_processes() -> None:
    """In a fork, where `multiprocessing` would try to join its parent's children."""
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]


def end_child_processes() -> None:
    """The exit handler of `multiprocessing`. It ends the daemons, and joins the rest."""
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]


def abandon_child_processes() -> None:
    """Makes that handler do nothing."""
    vars(multiprocessing.util)["_exiting"] = True


def seed_sequence(bit_generator: Any) -> Any:
    """NumPy's, which is public only from its release 1.25."""
    return bit_generator._seed_seq


def clear_type_cache() -> None:
    """Replacing an entry writes to the old one's name, which in a fork copies a page."""
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()


def keep_for_good(value: object) -> None:
    """Not even the end of the interpreter frees it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def set_on_a_builtin_class(cls: type, name: str, value: object) -> None:
    """Python refuses `setattr` there, and a subclass would not reach earlier imports."""
    gc.get_referents(vars(cls))[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def is_listed(cls: type) -> bool:
    """Whether the garbage collector knows of this class's objects."""
    return bool(cls.__flags__ & _HAS_GC)


def before_modules_are_freed(action: Callable[[], None]) -> None:
    """It runs as Python ends, once daemon threads have stopped and garbage has been collected."""
    # Python resets a few names of `sys` just then, and this one last.
    vars(sys)["__interactivehook__"] = last = lambda: None
    keep_for_good(weakref.ref(last, lambda _: action()))


def exit_python(status: int) -> NoReturn:
    """As `sys.exit`, but from here, without unwinding the stack."""
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError


def is_importing(finder: FrameType) -> bool:
    """Whether a finder was called for an import, and not by code that only asks for a spec."""
    caller = finder.f_back and finder.f_back.f_back
    return bool(caller and caller.f_code.co_name == "_find_and_load_unlocked")


_print_warning = vars(warnings)["_showwarnmsg_impl"]
run_exit_handlers = atexit._run_exitfuncs
join_threads_for_good: Callable[[], None] = threading._shutdown  # type: ignore[attr-defined]
LOADING = (sys.modules["_frozen_importlib"], "_find_and_load")
"""The function that every load of a module, and every `import_module`, goes through."""
