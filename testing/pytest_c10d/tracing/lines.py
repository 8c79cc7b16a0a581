"""Finds the line of the user's code behind a call, and the purpose for which a library made it."""

import functools
import inspect
import os
import sys
import sysconfig
from types import FrameType
from typing import Literal

import torch

from .._compat import frames
from ..protocol.trace import NOWHERE, Line, Purpose
from . import purposes

Owner = Literal["c10d", "plumbing", "torch", "library", "runner", "user"]
"""Whose code a file is. "plumbing" only passes calls on, and "runner" is this package."""

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TRACER = (_OURS + "tracing", _OURS + "_compat")
_OWNERS: dict[str | tuple[str, ...], Owner] = {
    _TORCH + os.path.join("distributed", "distributed_c10d.py"): "c10d",
    _TORCH + os.path.join("distributed", "c10d_logger.py"): "plumbing",
    (_TORCH + "_ops.py", _TORCH + "overrides.py", _OURS + "pretend"): "plumbing",
    _OURS + os.path.join("early", "writes.py"): "plumbing",
    # A comparison puts these between the program and its samplers or operators.
    tuple(_OURS + os.path.join("training", name) for name in ("fairness", "steady")): "plumbing",
    (*_TRACER, _OURS + os.path.join("rank", "group", "world.py")): "plumbing",
    _TORCH: "torch",
    (_OURS + "common", _OURS + "cli"): "user",
    _OURS: "runner",
}
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ", "<eval_with_key>")
_INSTALLED = tuple(f"{os.sep}{name}-packages{os.sep}" for name in ("site", "dist"))
_GENERATED = f"{os.sep}torchinductor_"
_WAITING = ("torch.autograd", "torch.nn.parallel", "torch.futures", "torch.distributed")
_READING_AND_WRITING = ("torch.distributed.checkpoint", "torch.distributed.elastic")


@functools.cache
def owner_of(path: str) -> Owner:
    """Returns whose code the source file at `path` is."""
    for prefix, owner in _OWNERS.items():
        if path.startswith(prefix):
            return owner
    if any(folder in path for folder in _INSTALLED):
        return "library"
    return "plumbing" if path.startswith(_PYTHON) or _GENERATED in path else "user"


def is_the_tracers(frame: FrameType | None) -> bool:
    """Tells whether a frame runs tracing code, or standard library code that tracing has called."""
    while frame is not None and frame.f_code.co_filename.startswith(_PYTHON):
        if any(folder in frame.f_code.co_filename for folder in _INSTALLED):
            break
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(_OURS + "tracing")


def locate(frame: FrameType | None) -> tuple[str, Line, Purpose | None]:
    """Returns the name, the user's line and the purpose of the call that `frame` is making.

    The name is that of the outermost `torch.distributed` function on the way, or is empty.
    """
    name = ""
    between: list[FrameType] = []
    while frame is not None:
        owner = owner_of(frame.f_code.co_filename)
        if owner == "library" and frame.f_globals.get("__name__") == "__main__":
            # A script that a package ships is still the program.
            owner = "user"
        if owner == "user":
            if not between:
                return name, (frame.f_code.co_filename, frame.f_lineno, ""), None
            break
        if owner == "runner":
            break
        if owner == "c10d":
            name = frame.f_code.co_name
        elif owner != "plumbing":
            between.append(frame)
        frame = frame.f_back
    if frame is None or owner != "user":
        # The test itself is in an installed package, or the thread is a library's.
        owners = [owner_of(one.f_code.co_filename) for one in between]
        if "library" in owners:
            innermost = owners.index("library")
            frame = between[innermost]
            between = between[:innermost]
    line = (frame.f_code.co_filename, frame.f_lineno, _entry(between)) if frame else NOWHERE
    return name, line, purposes.of(between)


def fsdp_module(frame: FrameType | None) -> str | None:
    """Returns the name of the module for which FSDP is making the call in `frame`."""
    below = []
    while frame and owner_of(frame.f_code.co_filename) in ("c10d", "plumbing", "torch"):
        below.append(frame)
        frame = frame.f_back
    return frames.fsdp_module(below)


def _entry(between: list[FrameType]) -> str:
    """Names the library function that the user called, skipping its decorators and dispatchers."""
    for frame in reversed(between):
        code = frame.f_code
        name: str = getattr(code, "co_qualname", code.co_name)
        is_public = not code.co_name.startswith("_") or code.co_name in ("__init__", "__iter__")
        if is_public and "<" not in name and not code.co_flags & inspect.CO_NESTED:
            return f"{str(frame.f_globals.get('__name__')).partition('.')[0]}'s {name}"
    return ""


def in_c10d(function: str) -> FrameType | None:
    """Returns the frame of the named `torch.distributed` function, if it made the present call."""
    frame: FrameType | None = sys._getframe(1)
    while frame and owner_of(frame.f_code.co_filename) in ("c10d", "plumbing"):
        if frame.f_code.co_name == function and owner_of(frame.f_code.co_filename) == "c10d":
            return frame
        frame = frame.f_back
    return None


def may_wait_for_a_peer(frame: FrameType) -> bool:
    """Tells whether this frame may have called C++ of torch that waits for collectives.

    Anywhere else in torch, as in `save` or `load`, a rank that stands still is waiting for its
    disk.
    """
    module = str(frame.f_globals.get("__name__"))
    if module == "torch._ops":
        operator = str(frames.self_of(frame))
        return "c10d" in operator or "dtensor" in operator
    is_listed = module.startswith(_WAITING) and not module.startswith(_READING_AND_WRITING)
    return is_listed or frame.f_code.co_filename.startswith(_TRACER)
