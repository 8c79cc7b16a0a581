"""Python's own private API, and where it keeps libraries. A test fails if one of them moves."""

import atexit
import os
import site
import subprocess
import sys
import sysconfig
import threading
import warnings

_SITES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))
# On Windows that list has the prefix too, which may hold the project.
PACKAGE_FOLDERS = tuple(os.path.join(folder, "") for folder in _SITES if folder != sys.prefix)
LIBRARY_FOLDERS = (os.path.join(sysconfig.get_path("stdlib"), ""), *PACKAGE_FOLDERS)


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


_print_warning = vars(warnings)["_showwarnmsg_impl"]
run_exit_handlers = atexit._run_exitfuncs
forget_exit_handlers = atexit._clear
