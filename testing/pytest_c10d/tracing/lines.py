"""Finds the line of the user's code behind a call."""

import os
from types import CodeType, FrameType

import torch

from ..protocol.trace import Line

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = (_TORCH, _OURS + "tracing", _OURS + "_compat", os.path.join(_OURS, "rank", "world.py"))
_C10D = _TORCH + os.path.join("distributed", "distributed_c10d.py")


def locate(frame: FrameType | None) -> tuple[str, Line]:
    """The outermost `torch.distributed` function called, if any, and the user's line."""
    name = ""
    while frame is not None:
        path = frame.f_code.co_filename
        if path == _C10D:
            name = frame.f_code.co_name
        elif not path.startswith(_PLUMBING) and not path.endswith("contextlib.py"):
            return name, (path, frame.f_lineno)
        frame = frame.f_back
    return name, ("", 0)


def is_inside_torch(code: CodeType) -> bool:
    return code.co_filename.startswith(_PLUMBING[:3])


def is_the_runners(line: Line) -> bool:
    return line[0].startswith(_OURS + "rank")
