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
    """Writes the failure, and the names of its classes, by which an `xfail` mark is matched."""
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
    """Prints a traceback that has frames to leave out. Tells whether it has."""
    is_shorter = bool(os.environ.get(PRETEND)) or _is_for_want_of_a_gpu(error)
    if is_shorter:
        print("".join(_told(error).format()), end="", file=sys.stderr)
    return is_shorter


def _told(error: BaseException) -> traceback.TracebackException:
    """Leaves out the frames of pretend GPUs, and for a missing GPU all but the script's last."""
    told = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in told.stack if not frame.filename.startswith(_PRETENDING)]
    if _is_for_want_of_a_gpu(error):
        told.__cause__ = told.__context__ = None
        frames = [frame for frame in frames if frame.filename == frames[0].filename][-1:]
    told.stack[:] = frames
    return told


def _is_for_want_of_a_gpu(error: BaseException) -> bool:
    return pretence.is_for_want_of_a_gpu("".join(traceback.format_exception_only(error)))
