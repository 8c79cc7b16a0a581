"""`c10d-test check`, which runs the conformance suite on one backend."""

import hashlib
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import platformdirs
import pytest
from rich.console import Console

from ..backends import registry
from ..controller.telling.rerun import as_typed
from ..launch.torchrun_env import is_follower
from ..marks.known_failures import CHECKED_FILE
from ..report import terminal
from ..report.baseline import check_fits
from ..report.records import Run
from . import report
from .plugin import Target
from .session import Session

# Matches a comma between test names, but not a comma among a test's parameters in brackets.
_COMMA = re.compile(r",(?![^\[]*\])")
# An id that was copied from pytest's output starts with the path from the current folder.
_FILE = re.compile(rf"^([^\[]*[/\\])?{re.escape(CHECKED_FILE)}::")
_ID = re.compile(rf"{_FILE.pattern}|Test\w+(::|$)")


class Options(NamedTuple):
    """The options of `check`, apart from those that describe the backend under test."""

    only: Sequence[str]
    reports: Sequence[str]
    baseline: str | None
    quick: bool
    shard: tuple[int, int] | None


def run(console: Console, target: Target, options: Options) -> int:
    """Runs the conformance suite, shows the results, and returns the exit status."""
    prefix = target.command("check")
    baseline = report.read_baseline(options.baseline)
    if baseline:
        backends = map(registry.resolve, registry.split(target.backend))
        check_fits([backend.name for backend in backends], *baseline)
    ids, rest = split_ids(target.pytest_args)
    typed = (name.strip() for text in (*options.only, *ids) for name in _COMMA.split(text))
    names = [_FILE.sub("", name) for name in typed if name]
    command = [*prefix, *(word for name in names for word in ("--only", name))]
    own = ["-o", f"cache_dir={_cache_folder(target)}"]
    if options.quick:
        command.append("--quick")
        own.append("--command-quick")
    if options.shard:
        command += ["--shard", "{}/{}".format(*options.shard)]
        own += ["--command-shard", *map(str, options.shard)]
    session = Session(
        console, [*command, *rest], verbose=True if names else None, baseline=baseline
    )
    tests = [f"{CHECKED_FILE}::{name}" for name in names] or [CHECKED_FILE]
    args = [*(f"--c10d-report={name}" for name in options.reports), *rest]
    status = session.main(["starting.py", *tests], target._replace(pytest_args=args), options=own)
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
    for line in _next_steps(result, prefix, in_detail=bool(names)):
        terminal.say(console, line)
    terminal.show_verdict(result, console)
    return status or report.exit_status(result)


def split_ids(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits pytest's arguments into the ids of tests and all the other arguments.

    The value of a `--deselect` stays among the other arguments, and gets the suite's file name in
    front.
    """
    ids: list[str] = []
    rest: list[str] = []
    for arg in args:
        rest += arg.split("=", 1) if arg.startswith("--deselect=") else [arg]
        before = rest[-2] if len(rest) > 1 else ""
        if before == "--deselect":
            rest[-1] = f"{CHECKED_FILE}::{_FILE.sub('', rest[-1])}"
        elif _ID.match(arg) and not arg.startswith("-") and not re.fullmatch(r"-\w*[km]", before):
            ids.append(rest.pop())
    return ids, rest


def _cache_folder(target: Target) -> str:
    """Returns the folder for pytest's cache, which `--lf` reads.

    The cache is not in the current folder, because the tests there have their own failures.
    """
    key = os.fsencode(repr([os.getcwd(), *target.command("check")]))
    folder = platformdirs.user_cache_path("pytest-c10d", appauthor=False)
    return str(folder / hashlib.sha256(key).hexdigest()[:16])


def _next_steps(run: Run, prefix: list[str], *, in_detail: bool) -> list[str]:
    """Returns the lines that say why no test ran, or which command to try after a failure."""
    if run.verdict == "empty":
        reasons = [test.reason for test in run.tests if test.reason]
        why = f"Every test was skipped: {reasons[0]}." if reasons else "No test was selected."
        return [f"No test ran on {prefix[2]}, so nothing was checked. {why}"]
    if in_detail or not run.failures:
        return []
    new = {change.id for change in run.baseline.newly_failing} if run.baseline else set()
    first = min(run.failures, key=lambda test: test.id not in new)
    lines = [f"For a failure's detail: {as_typed([*prefix, '--only', first.name])}"]
    if any(test.kind == "error" and (test.dtype or test.reduce_op) for test in run.failures):
        discover = as_typed([prefix[0], "discover", *prefix[2:]])
        lines.append(f"To declare what the backend refuses on purpose: {discover}")
    return lines
