"""Records expecttest's values under EXPECTTEST_ACCEPT, so that only the controller edits files."""

import functools
import os
import sys
from typing import Any

import expecttest

from ...protocol.reports import InlineValue

_seen: list[InlineValue] = []


def intercept() -> None:
    """Replaces `assert_expected_inline` with a version that records values and edits no file.

    It must run before any test module imports that function by name.
    """
    original = expecttest.assert_expected_inline

    @functools.wraps(original)
    def assert_expected_inline(actual: str, expect: str, skip: int = 0, **options: Any) -> None:
        __tracebackhide__ = True
        if not os.getenv("EXPECTTEST_ACCEPT"):
            original(actual, expect, skip + 1, **options)
            return
        if filters := options.get("expect_filters"):
            actual = expecttest.replace_many(filters, actual)
        caller = sys._getframe(1 + skip)
        at = options.get("pos") or expecttest.PositionInfo(
            caller.f_code.co_filename, caller.f_lineno
        )
        _seen.append(InlineValue(at.filename, at.lineno, expect, actual))

    expecttest.assert_expected_inline = assert_expected_inline


def take() -> tuple[InlineValue, ...]:
    """Returns the distinct values that were recorded since the last call, and forgets them."""
    seen = tuple(dict.fromkeys(_seen))
    _seen.clear()
    return seen
