"""Leaves the exception that has ended a script in a file, for the controller."""

import json
import os
import sys
import traceback
from pathlib import Path

from ...early.script import PRETEND
from ...protocol import pretence
from ...protocol.reports import Failure
from ...protocol.text import cut
from .. import exceptions

_PRETENDING = str(Path(__file__).parents[2] / "pretend")


def write(stem: str, error: BaseException) -> None:
    """Writes the failure to the rank's file, with the names of the exception's classes.

    The controller matches those names against an `xfail` mark.
    """
    told = _told(error)
    last = told.stack[-1:]
    failure = Failure(
        "wrong" if isinstance(error, AssertionError) else "error",
        cut("".join(traceback.format_exception_only(error)).strip(), 4000),
        last[0].filename if last else "",
        (last[0].lineno or 0) if last else 0,
        cut("".join(told.format()).strip()),
        exception=type(error).__name__,
        source=exceptions.source_of(error),
    )
    classes = [cls.__qualname__ for cls in type(error).__mro__]
    Path(f"{stem}.part").write_text(json.dumps([failure, classes]))
    os.replace(f"{stem}.part", f"{stem}.failure")


def show_if_shorter(error: BaseException) -> bool:
    """Prints a shortened traceback, if frames should be left out. Tells whether it printed."""
    is_shorter = bool(os.environ.get(PRETEND)) or _is_for_want_of_a_gpu(error)
    if is_shorter:
        print("".join(_told(error).format()), end="", file=sys.stderr)
    return is_shorter


def _told(error: BaseException) -> traceback.TracebackException:
    """Returns the exception's traceback as the user should see it.

    The frames of pretend GPUs are left out. If the error is a missing GPU, only the script's own
    last frame stays.
    """
    told = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in told.stack if not frame.filename.startswith(_PRETENDING)]
    if _is_for_want_of_a_gpu(error):
        told.__cause__ = told.__context__ = None
        frames = [frame for frame in frames if frame.filename == frames[0].filename][-1:]
    told.stack[:] = frames
    return told


def _is_for_want_of_a_gpu(error: BaseException) -> bool:
    return pretence.is_for_want_of_a_gpu("".join(traceback.format_exception_only(error)))
