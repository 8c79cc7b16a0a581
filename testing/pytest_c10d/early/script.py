"""Prepares the interpreter of a script, and the interpreters that the script starts."""

import atexit
import faulthandler
import os
import sys

from . import generators, writes
from .import_hooks import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType

STEM = "PYTEST_C10D_SCRIPT"
"""The variable with the common start of the paths of the rank's files.

Child processes inherit it.
"""
LAUNCHED = "PYTEST_C10D_LAUNCHED"
"""The variable with the seed and the deadline. Only the process that the runner started sees it."""
PRETEND = "PYTEST_C10D_PRETEND"
"""The variable with a `protocol.pretence.Machine`. It is empty or unset without pretend GPUs."""
COVERAGE = "COVERAGE_PROCESS_CONFIG"


def prepare(stem: str) -> None:
    """Sets up seeds, stack dumps, coverage and the hook on writes, before the script runs.

    The rest can wait, and is left to `rank.script` once torch has loaded.
    """
    stack_file = None
    if launched := os.environ.pop(LAUNCHED, None):
        seed, seconds = launched.split()
        if os.environ.get("PYTHONHASHSEED") == seed:
            # Python has read the hash seed by now, and the script's children must not share it.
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
    """Gives this process pretend GPUs once it imports torch, if the environment asks for them."""
    if os.environ.get(PRETEND):
        when_imported("torch", lambda _: _pretend())


def _pretend() -> None:
    # The variable may have been cleared since the interpreter started.
    if os.environ.get(PRETEND):
        __import__("pytest_c10d.pretend", fromlist=["install"]).install()


def _note_an_uncaught_error(stem: str) -> None:
    """Arranges for an uncaught error to be written to a file, and shown in short if possible."""
    pid = os.getpid()

    def note() -> None:
        error = getattr(sys, "last_value", None)
        if error and os.getpid() == pid:
            try:  # noqa: SIM105
                _call("failure", "write", stem, error)
            except Exception:
                # A file beside the script hides a standard module that the import needs. The
                # script's stderr still has the traceback.
                pass

    def show(
        kind: type[BaseException], error: BaseException, traceback: "TracebackType | None"
    ) -> None:
        if "torch" not in sys.modules or not _call("failure", "show_if_shorter", error):
            show_as_usual(kind, error, traceback)

    show_as_usual = sys.excepthook
    sys.excepthook = show
    atexit.register(note)
    # threading's exit handlers run before Python waits for threads, which may never end.
    when_imported("threading", lambda threading: threading._register_atexit(note))  # noqa: SLF001


def _call(module: str, function: str, *args: object) -> object:
    """Imports a module of `rank.script` only now, and calls one of its functions."""
    loaded = __import__(f"pytest_c10d.rank.script.{module}", fromlist=[function])
    return getattr(loaded, function)(*args)
