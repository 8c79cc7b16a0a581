"""Lets code that expects a process of its own run in a rank, as if pytest were not there."""

import contextlib
import gc
import io
import logging
import sys
import threading
import warnings
from collections.abc import Iterator

from .._compat import python_api
from ..rank import ending, warmup

_NO_LIMIT = 1e6


def leave_pytests_handlers() -> None:
    """Warnings and stray exceptions are then printed, as Python does."""
    warnings.resetwarnings()
    warnings.filters[:] = warmup.PLAIN_FILTERS  # type: ignore[index]
    python_api.print_warnings()
    sys.unraisablehook, threading.excepthook = sys.__unraisablehook__, threading.__excepthook__


@contextlib.contextmanager
def as_a_whole_process() -> Iterator[None]:
    """Begins and ends as the interpreter does. The process must serve no further test."""
    __tracebackhide__ = True
    leave_pytests_handlers()
    # With any handler in place, logging.basicConfig would do nothing.
    logging.root.handlers.clear()
    logging.root.setLevel(logging.WARNING)
    try:
        yield
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    ending.join_threads(_NO_LIMIT)
    ending.save_coverage()
    python_api.run_exit_handlers()
    for candidate in gc.get_objects():
        if issubclass(type(candidate), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            # Python would close the files that were left open, and os._exit does not.
            with contextlib.suppress(OSError, ValueError):
                candidate.flush()
