"""Tells whether an exception is the test's own, or comes from communication with other ranks.

It also finds a test's exception that has not reached pytest, because the clean-up after it is stuck
or has raised another.
"""

import ast
import dis
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Literal

from .._compat import frames, python_api

Source = Literal["test", "communication", "lost peer"]

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (peer|remote peer)|Broken pipe|Connection was likely closed"
    r"|remote process exited|Socket (unexpectedly )?closed|connectFullMesh failed|pair closure"
)
_COMMUNICATING = ("torch.distributed.distributed_c10d", "pytest_c10d.tracing.hooks")
_RAISE = dis.opmap["RAISE_VARARGS"]


def source_of(error: BaseException) -> Source:
    """Returns where an exception comes from: the test, communication, or a lost peer.

    An exception that wraps an error of communication counts as such an error too.
    """
    if isinstance(members := getattr(error, "exceptions", None), tuple) and members:
        sources = set(map(source_of, members))
        return sources.pop() if len(sources) == 1 else "test"
    found = [one for one in _chain(error) if _is_of_communication(one)]
    if any(_LOST_PEER.search(str(one)) for one in found):
        return "lost peer"
    return "communication" if found else "test"


def unwinding(thread: int) -> list[BaseException]:
    """Returns the test's exception that is still on its way up another thread's stack.

    The list has that one exception, or is empty.
    """
    lines = dict(traceback.walk_stack(sys._current_frames()[thread]))
    return _unwinding(python_api.handled_exception(thread), lines)


def displaced_by(error: BaseException) -> list[BaseException]:
    """Returns the test's exception that was on its way up when its clean-up raised `error`.

    The list has that one exception, or is empty.
    """
    return _unwinding(error.__context__, dict(traceback.walk_tb(error.__traceback__)))


def _unwinding(handled: BaseException | None, lines: dict[FrameType, int]) -> list[BaseException]:
    """Returns the first of the test's own exceptions in `handled`'s chain that is not caught.

    `lines` has the line that each frame of the stack has reached.
    """
    found = []
    for error in _chain(handled):
        if (head := error.__traceback__) and head.tb_frame in lines:
            is_news = isinstance(error, Exception) or type(error).__name__ == "Failed"
            is_caught = _is_caught(head.tb_frame, head.tb_lineno, lines[head.tb_frame])
            if is_news and not is_caught and source_of(error) == "test":
                found.append(error)
        lines |= traceback.walk_tb(error.__traceback__)
    return found[:1]


def _is_caught(frame: FrameType, came_from: int, now_at: int) -> bool:
    """Tells whether the frame is in an `except` block that has no `raise`.

    The block must belong to a `try` around the line `came_from`, where the exception arose.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):
        return False
    return any(
        handler.lineno <= now_at <= (handler.end_lineno or 0)
        and not any(isinstance(inner, ast.Raise) for inner in ast.walk(handler))
        for node in ast.walk(tree)
        if isinstance(node, ast.Try) and node.handlers
        if node.lineno <= came_from < node.handlers[0].lineno
        for handler in node.handlers
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_of_communication(error: BaseException) -> bool:
    """Tells whether the exception was raised in `torch.distributed` or in a backend."""
    last = error.__traceback__
    dist = sys.modules.get("torch.distributed")
    if not (isinstance(error, RuntimeError) and last and dist):
        return False
    ours = tuple(filter(None, (getattr(dist, n, None) for n in ("ProcessGroup", "Work", "Store"))))
    for frame, _ in traceback.walk_tb(last):
        is_backend = isinstance(frames.self_of(frame), ours)
        if is_backend or frame.f_globals.get("__name__") in _COMMUNICATING:
            return True
    while last.tb_next:
        last = last.tb_next
    # DDP's reducer and untraced waits raise from C++, at any line, but never by a `raise`.
    if last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE:
        return False
    return isinstance(error, dist.DistError) or bool(_LOST_PEER.search(str(error)))
