"""Tells the threads that might yet make a call from those that cannot."""

from types import FrameType
from typing import Literal

from .._compat import frames
from ..protocol.trace import Purpose
from ..unpatched import Real
from . import lines

Role = Literal["housekeeping", "idle", "busy"]
"""An `idle` thread runs the user's code when it is given some, and has been given none."""

# By the module of a thread's own function, or its start.
_HOUSEKEEPING = (
    *("tqdm.", "rich.", "multiprocessing.queues", "multiprocessing.resource_sharer"),
    *("torch.utils.data._utils.pin_memory", "torch._inductor.compile_worker"),
    *("tensorboard.", "tensorboardX.", "pytest_c10d.gc_pause"),
)


def role_of(innermost: FrameType) -> Role:
    stack: list[FrameType] = []
    frame: FrameType | None = innermost
    while frame is not None:
        if lines.owner_of(frame.f_code.co_filename) == "user":
            return "busy"
        stack.insert(0, frame)
        frame = frame.f_back
    while stack and _module(stack[0]) == "threading":
        del stack[0]
    if not stack:
        return "busy"
    if _module(stack[0]).startswith(_HOUSEKEEPING):
        return "housekeeping"
    is_idle = frames.IDLE_TESTS.get((_module(stack[0]), stack[0].f_code.co_name))
    return "idle" if is_idle and is_idle(stack) else "busy"


def describe(ident: int, purpose: Purpose | None) -> str:
    """Empty for a thread that C++ has started, such as autograd's, which acts for the main one."""
    if purpose == "async save":
        return "async_save's thread"
    names = (one.name for one in Real.threads() if one.ident == ident)
    return next((f"the thread {name!r}" for name in names if not name.startswith("Dummy-")), "")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
