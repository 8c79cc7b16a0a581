"""`c10d-test check`: the conformance suite on one backend."""

import re
from collections.abc import Sequence

import pytest
from rich.console import Console

from ..controller.rerun import as_typed
from ..launch.torchrun_env import is_follower
from ..report import terminal
from ..report.records import Run
from .plugin import Target
from .session import Session

_SUITE = "conformance.py"
# Not one among a test's parameters.
_COMMA = re.compile(r",(?![^\[]*\])")


def run(console: Console, target: Target, only: Sequence[str], reports: Sequence[str]) -> int:
    prefix = target.command("check")
    names = [name.strip() for text in only for name in _COMMA.split(text) if name.strip()]
    selection = [word for name in names for word in ("--only", name)]
    session = Session(console, [*prefix, *selection, *target.pytest_args], verbose=bool(only))
    tests = [f"{_SUITE}::{name.removeprefix(f'{_SUITE}::')}" for name in names] or [_SUITE]
    args = [*(f"--c10d-report={name}" for name in reports), *target.pytest_args]
    status = session.main(["starting.py", *tests], target._replace(pytest_args=args))
    result = session.run
    if (
        is_follower()
        or result is None
        or (status == pytest.ExitCode.USAGE_ERROR and not result.tests)
    ):
        return status
    if session.show_why_it_could_not_start():
        return pytest.ExitCode.TESTS_FAILED
    terminal.show(result, console)
    for line in _next_steps(result, prefix, in_detail=bool(only)):
        terminal.say(console, line)
    terminal.show_verdict(result, console)
    if status == pytest.ExitCode.OK and result.verdict != "passed":
        failed = result.verdict == "failed"
        return pytest.ExitCode.TESTS_FAILED if failed else pytest.ExitCode.NO_TESTS_COLLECTED
    return status


def _next_steps(run: Run, prefix: list[str], *, in_detail: bool) -> list[str]:
    if run.verdict == "empty":
        reasons = [test.reason for test in run.tests if test.reason]
        why = f"Every test was skipped: {reasons[0]}." if reasons else "No test was selected."
        return [f"No test ran on {prefix[2]}, so nothing was checked. {why}"]
    if in_detail or not run.failures:
        return []
    lines = [f"For a failure's detail: {as_typed([*prefix, '--only', run.failures[0].name])}"]
    if any(test.kind == "error" and (test.dtype or test.reduce_op) for test in run.failures):
        discover = as_typed([prefix[0], "discover", *prefix[2:]])
        lines.append(f"To declare what the backend refuses on purpose: {discover}")
    return lines
