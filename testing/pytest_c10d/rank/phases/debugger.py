"""Runs pdb in a rank. The controller relays pdb's text to the terminal, and typed lines back."""

import functools
import pdb
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal

import pytest

from ..._compat import patches
from ..._compat.python_api import LIBRARY_FOLDERS
from ...launch.stacks import is_plumbing
from ...protocol.reports import DebuggerOutput

_CONTINUES = -1


class Line:
    """The debugger's stdin and stdout, which both go through the channel to the controller."""

    encoding = "utf-8"

    def __init__(self, send: Callable[[DebuggerOutput], None], receive: Callable[[], str]) -> None:
        self._send = send
        self._receive = receive
        self._written: list[str] = []
        self.in_use = threading.RLock()

    def write(self, text: str) -> int:
        self._written.append(text)
        return len(text)

    def flush(self) -> None:
        """Does nothing. Text is sent with the next prompt, so ranks never interrupt each other."""

    def isatty(self) -> bool:
        return False

    def readline(self) -> str:
        self.say("prompt")
        return self._receive()

    def say(self, then: Literal["prompt", "step", "continue", "quit"]) -> None:
        """Sends the text that was written so far, and says what the debugger does next."""
        text, self._written = "".join(self._written), []
        self._send(DebuggerOutput(text, then))


class Debugger:
    """The ways into pdb in a rank: `breakpoint()`, `--trace`, `--pdb` and torch's breakpoint."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._open: list[_Pdb] = []
        self.rank = 0
        self.obstacle: str | None = None
        """The reason why the debugger cannot reach the user, or None if it can."""
        # breakpoint() calls pdb.set_trace, unless PYTHONBREAKPOINT says otherwise.
        vars(pdb)["set_trace"] = vars(pytest)["set_trace"] = self._set_trace
        patches.replace_debugger(functools.partial(self._make, _AtOnce))

    def from_the_start(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a test function so that the debugger stops at its first line, for `--trace`."""

        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return self._make(_Pdb).runcall(function, *args, **kwargs)

        return traced

    def post_mortem(self, place: BaseException | FrameType | None) -> None:
        """Opens the debugger on an exception or a frame.

        With None, it tells the controller to go on.
        """
        if isinstance(place, FrameType):
            _AfterFailure(self._line, self.rank).open(place, None)
        elif place is not None:
            _AfterFailure(self._line, self.rank).open(None, place.__traceback__)
        else:
            self._line.say("continue")

    def end_stepping(self) -> None:
        """Removes the trace function of any debugger that is stepping. Call it as a phase ends."""
        while self._open:
            if getattr(sys.gettrace(), "__self__", None) is self._open.pop():
                sys.settrace(None)

    def _set_trace(self, *args: object, header: str | None = None, **kwargs: object) -> None:
        __tracebackhide__ = True
        debugger = self._make(_Pdb)
        if header is not None:
            debugger.message(header)
        debugger.set_trace(sys._getframe(1))

    def _make(self, kind: type["_Pdb"]) -> "_Pdb":
        __tracebackhide__ = True
        if self.obstacle:
            pytest.fail(f"the debugger cannot stop in a rank: {self.obstacle}", pytrace=False)
        self._open.append(kind(self._line, self.rank))
        return self._open[-1]


class _Pdb(pdb.Pdb):
    """A pdb that talks over the `Line`, and keeps out of the runner's frames."""

    def __init__(self, line: Any, rank: int) -> None:
        super().__init__(stdin=line, stdout=line, nosigint=True)
        self._line: Line = line
        self.prompt = f"[rank {rank}] (Pdb) "

    def interaction(self, frame: FrameType | None, trace: Any) -> None:
        __tracebackhide__ = True
        with self._line.in_use:
            super().interaction(frame, trace)
            if self.quitting:
                self._line.say("quit")
                self._end_the_test()
            else:
                self._line.say("step" if self._steps() else "continue")

    def stop_here(self, frame: FrameType) -> bool:
        if not super().stop_here(frame) or is_plumbing(frame.f_code.co_filename):
            return False
        # The runner also calls the standard library, so the test must be somewhere on the stack.
        return any(_is_of_the_test(one) for one, _ in traceback.walk_stack(frame))

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        whole, _ = super().get_stack(f, t)
        first = next((n for n, entry in enumerate(whole) if _is_of_the_test(entry[0])), None)
        if first is None:
            return whole, len(whole) - 1
        stack = [entry for entry in whole[first:] if not is_plumbing(entry[0].f_code.co_filename)]
        return stack, len(stack) - 1

    def _steps(self) -> bool:
        """Tells whether the user's last command was a step of some kind, and not `continue`."""
        return self.stoplineno != _CONTINUES or self.stopframe is not self.botframe

    def _end_the_test(self) -> None:
        __tracebackhide__ = True
        # pdb's own exception is swallowed on the way, and the test would pass.
        pytest.fail("the debugger was quit", pytrace=False)


class _AtOnce(_Pdb):
    """The pdb for `torch.distributed.breakpoint`.

    It opens at once in the user's frame, while the other ranks wait.
    """

    def message(self, text: str) -> None:
        if "Type 'up'" not in text:
            super().message(text)

    def set_trace(self, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        callers = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
        self.reset()
        self.botframe = callers[-1]
        self.interaction(callers[0], None)
        if self._steps() or self.breaks:
            for frame in callers:
                frame.f_trace = self.trace_dispatch
            sys.settrace(self.trace_dispatch)


class _AfterFailure(_Pdb):
    """The pdb for `--pdb`, which opens in the innermost frame of the user's own code."""

    def open(self, frame: FrameType | None, trace: Any) -> None:
        self.reset()
        self.interaction(frame, trace)

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, last = super().get_stack(f, t)
        paths = (frame.f_code.co_filename for frame, _ in stack)
        own = [index for index, path in enumerate(paths) if not path.startswith(LIBRARY_FOLDERS)]
        return stack, own[-1] if own else last

    def _steps(self) -> bool:
        return False

    def _end_the_test(self) -> None:
        """Does nothing, since the test has ended already."""


def _is_of_the_test(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "").partition(".")[0]
    return not (module in sys.stdlib_module_names or is_plumbing(frame.f_code.co_filename))
