"""The two kinds of error on pretend GPUs: what real GPUs raise, and what cannot be pretended."""

import contextlib
import os
import sys
from typing import NoReturn

from ..early.script import PRETEND
from ..protocol import pretence
from ..tracing import lines
from ..unpatched import unpatched


def as_on_gpus(text: str, kind: type[Exception] = RuntimeError) -> Exception:
    """Returns an error that real GPUs would give, with the user's line added.

    `text` starts with the words of the real error.
    """
    return kind(f"{text}{_at_the_users_line()}")


def refuse(what: str) -> NoReturn:
    """Raises `NotImplementedError` for a feature that cannot be pretended.

    It also notes the refusal in a file for the runner, so that a program which catches the error
    does not pass.
    """
    __tracebackhide__ = True
    text = f"{what}{_at_the_users_line()}"
    with unpatched(), contextlib.suppress(OSError):
        path = pretence.Machine.parse(os.environ.get(PRETEND, "")).refusals
        with open(path, "a", encoding="utf-8", errors="replace") as file:
            print(text, file=file)
    raise NotImplementedError(f"{pretence.CANNOT} {text}")


def _at_the_users_line() -> str:
    path, number, _ = lines.locate(sys._getframe(1))[1]
    return f" (at {os.path.basename(path)}:{number})" if number else ""
