"""Lets code that expects a process of its own run in a rank, as if pytest were not there."""

import logging
import sys
import threading
import warnings

from .._compat import python_api
from ..rank import warmup


def leave_pytests_handlers() -> None:
    """Warnings and stray exceptions are then printed, as Python does."""
    warnings.resetwarnings()
    warnings.filters[:] = warmup.PLAIN_FILTERS  # type: ignore[index]
    python_api.print_warnings()
    sys.unraisablehook, threading.excepthook = sys.__unraisablehook__, threading.__excepthook__


def leave_pytest() -> None:
    """Logging, too, is as the interpreter begins with it. The process must serve no more tests."""
    leave_pytests_handlers()
    # With any handler in place, logging.basicConfig would do nothing.
    logging.root.handlers.clear()
    logging.root.setLevel(logging.WARNING)
