"""Runs calls that may block on threads of their own, so that a hang becomes a test's failure."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

import pytest

from ..marks.gates import Blocked
from .peers import PATIENCE, TICK, eventually, meet

# Tests outside the package import `eventually` and `meet` from here.
__all__ = ["BackgroundCall", "check_not_early", "eventually", "meet"]

T = TypeVar("T")

# A call may give up after this fraction of its timeout, since timers round, and Windows' clock
# moves in steps of 16 ms.
_EARLIEST = 0.8


def check_not_early(what: str, ending: str, took: float, timeout: float) -> None:
    """Fails the test if a call gave up well before its timeout. `ending` says how it ended."""
    __tracebackhide__ = True
    if took < timeout * _EARLIEST:
        pytest.fail(f"{what} gave up after {took:.2f} s, but its timeout is {timeout} s: {ending}")


class BackgroundCall(Generic[T]):
    """A call of `function` that starts at once on its own thread. `what` names it in failures."""

    _value: T

    def __init__(self, what: str, function: Callable[[], T]) -> None:
        self._what = what
        self._error: BaseException | None = None
        self._ended = threading.Event()
        self._started_at = self._ended_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, args=(function,), name=what, daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self._value = function()
        except BaseException as error:
            self._error = error
        self._ended_at = time.monotonic()
        self._ended.set()

    def ends_within(self, seconds: float) -> bool:
        """Waits up to `seconds` for the call to return or raise, and tells whether it has."""
        if not eventually(self._ended.wait, seconds):
            return False
        self._thread.join()
        return True

    def check_blocked(self, why: str) -> None:
        """Fails the test unless the call is still blocked, now and a moment later."""
        __tracebackhide__ = True
        if self.ends_within(5 * TICK):
            pytest.fail(f"{self._what} returned {self.result()!r:.80} although {why}")

    def result(self, seconds: float = PATIENCE) -> T:
        """Returns the call's result, or raises its exception.

        Use it once nothing should be holding the call up. The test fails if the call is still
        blocked after `seconds`.
        """
        __tracebackhide__ = True
        if not self.ends_within(seconds):
            raise Blocked(f"{self._what} should have returned, but is blocked after {seconds} s")
        if self._error:
            raise self._error
        return self._value

    def has_raised(self, seconds: float) -> bool:
        """Waits for the call to end, and tells whether it raised.

        The test fails if the call is still blocked after `seconds`.
        """
        __tracebackhide__ = True
        if not self.ends_within(seconds):
            raise Blocked(f"{self._what} is still blocked after {seconds} s")
        return isinstance(self._error, Exception)

    def error(self, timeout: float = 0) -> Exception:
        """Returns the exception that the call must raise, at the latest when `timeout` is over."""
        __tracebackhide__ = True
        left = max(0.0, self._started_at + timeout - time.monotonic())
        if not self.ends_within(left + PATIENCE):
            waited = time.monotonic() - self._started_at
            due = f"its timeout is {timeout} s" if timeout else "it should have raised"
            raise Blocked(f"{self._what} is still blocked after {waited:.1f} s, but {due}")
        if self._error is None:
            pytest.fail(f"{self._what} should have raised, but returned {self._value!r:.80}")
        if not isinstance(self._error, Exception):
            raise self._error
        return self._error

    def times_out(self, timeout: float, *, since: float | None = None) -> Exception:
        """Returns the exception that the call must raise when `timeout` is over, and no sooner.

        Whether it came too soon is measured from `since`, or by default from the call's start.
        """
        __tracebackhide__ = True
        error = self.error(timeout)
        took = self._ended_at - (self._started_at if since is None else since)
        check_not_early(self._what, repr(error), took, timeout)
        return error
