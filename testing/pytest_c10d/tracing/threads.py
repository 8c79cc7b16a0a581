"""Distinguishes the threads that might yet make a call from the threads that cannot."""

from types import FrameType
from typing import Literal

from .._compat import frames
from ..protocol.trace import Purpose
from ..unpatched import Real
from . import lines

Role = Literal["housekeeping", "idle", "busy"]
"""What a thread is doing. A "busy" thread might make a call, and a "housekeeping" one never does.

An "idle" thread runs the user's code when it is given some, and has none at present.
"""

# A thread does housekeeping if the module of its outermost function has one of these prefixes.
_HOUSEKEEPING = (
    "tqdm.",
    "rich.",
    "multiprocessing.queues",
    "multiprocessing.resource_sharer",
    "torch.utils.data._utils.pin_memory",
    "torch._inductor.compile_worker",
    "tensorboard.",
    "tensorboardX.",
    "pytest_c10d.gc_pause",
)


def role_of(innermost: FrameType) -> Role:
    """Returns the role of the thread whose innermost frame is given."""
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
    """Returns a phrase that names a thread in messages.

    The phrase is empty for a thread that C++ has started, such as autograd's, since that thread
    acts for the main thread.
    """
    if purpose == "async save":
        return "async_save's thread"
    names = (one.name for one in Real.threads() if one.ident == ident)
    return next((f"the thread {name!r}" for name in names if not name.startswith("Dummy-")), "")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
