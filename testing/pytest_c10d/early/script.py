"""Prepares the interpreter of a script, and those that the script starts."""

import atexit
import faulthandler
import os
import sys

from . import generators, writes
from .import_hooks import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

STEM = "PYTEST_C10D_SCRIPT"
"""Has the stem of the rank's files. The script's children inherit it."""
LAUNCHED = "PYTEST_C10D_LAUNCHED"
"""Has the seed and the deadline. Only the process that the runner has started sees it."""
PRETEND = "PYTEST_C10D_PRETEND"
"""Holds a `protocol.pretence.Machine`. It is empty or missing where GPUs are not pretended."""
COVERAGE = "COVERAGE_PROCESS_CONFIG"


def prepare(stem: str) -> None:
    """Does what cannot wait, and leaves the rest to `rank.script` once torch has loaded."""
    stack_file = None
    if launched := os.environ.pop(LAUNCHED, None):
        seed, seconds = launched.split()
        if os.environ.get("PYTHONHASHSEED") == seed:
            # It has done its work, and the script's children must not share it.
            del os.environ["PYTHONHASHSEED"]
        generators.take_over(int(seed))
        stack_file = os.open(f"{stem}.stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        faulthandler.enable(stack_file)
        faulthandler.dump_traceback_later(float(seconds), file=stack_file)
        _note_an_uncaught_error(stem)
        if COVERAGE in os.environ:
            __import__("coverage").process_startup()
    writes.watch()
    when_imported("torch", lambda _: _call("attachment", "attach", stem, stack_file))


def pretend_if_asked() -> None:
    """Gives this process pretend GPUs, as soon as it has torch."""
    if os.environ.get(PRETEND):
        when_imported("torch", lambda _: _pretend())


def _pretend() -> None:
    # The process may have been told otherwise by now.
    if os.environ.get(PRETEND):
        __import__("pytest_c10d.pretend", fromlist=["install"]).install()


def _note_an_uncaught_error(stem: str) -> None:
    pid = os.getpid()

    def note() -> None:
        if (error := getattr(sys, "last_value", None)) and os.getpid() == pid:
            try:  # noqa: SIM105
                _call("failure", "write", stem, error)
            except Exception:
                # The script hides a module of Python's. Its stderr still has the traceback.
                pass

    def show(kind: type[BaseException], error: BaseException, traceback: "Any") -> None:
        if "torch" not in sys.modules or not _call("failure", "show_if_shorter", error):
            show_as_usual(kind, error, traceback)

    show_as_usual, sys.excepthook = sys.excepthook, show
    atexit.register(note)
    # These handlers run before Python waits for threads, which may never end.
    when_imported("threading", lambda threading: threading._register_atexit(note))  # noqa: SLF001


def _call(module: str, function: str, *args: object) -> object:
    loaded = __import__(f"pytest_c10d.rank.script.{module}", fromlist=[function])
    return getattr(loaded, function)(*args)
