"""Leaves the exception that has ended a script in a file, for the controller."""

import json
import os
import traceback
from pathlib import Path

from ...protocol.reports import Failure
from ...protocol.text import cut
from .. import exceptions


def write(stem: str, error: BaseException) -> None:
    """Writes the failure, and the names of its classes, by which an `xfail` mark is matched."""
    last = traceback.extract_tb(error.__traceback__)[-1:]
    failure = Failure(
        "wrong" if isinstance(error, AssertionError) else "error",
        cut("".join(traceback.format_exception_only(error)).strip(), 4000),
        last[0].filename if last else "",
        (last[0].lineno or 0) if last else 0,
        cut("".join(traceback.format_exception(error)).strip()),
        exception=type(error).__name__,
        source=exceptions.source_of(error),
    )
    classes = [cls.__qualname__ for cls in type(error).__mro__]
    Path(f"{stem}.part").write_text(json.dumps([failure, classes]))
    os.replace(f"{stem}.part", f"{stem}.failure")
