"""The command that repeats a test."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import pytest

from ..._compat import pytest_api
from ...marks.identity import key_of, path_of
from ...marks.options import seed_of

# Every other option is repeated, since a project's own may change the verdict too.
_LEFT_OUT = {
    # Which tests run, and in what order.
    *("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "pyargs", "maxfail"),
    *("lf", "last_failed_no_failures", "failedfirst", "newfirst", "cacheclear"),
    *("stepwise", "stepwise_skip", "stepwise_reset", "splits", "group"),
    # Which process runs them.
    *("numprocesses", "maxprocesses", "dist", "distload", "tx", "maxworkerrestart"),
    # What is shown, and what is written over.
    *("verbose", "reportchars", "tbstyle", "showlocals", "durations", "durations_min", "color"),
    *("no_header", "no_summary", "disable_warnings", "showcapture", "usepdb", "trace", "basetemp"),
    *("xmlpath", "htmlpath", "report_log", "log_file", "c10d_report"),
    # It comes last, typed or not.
    "c10d_seed",
}


class FrontEnd(NamedTuple):
    """A command that runs pytest for the user. It picks tests by name, not by path."""

    command: Sequence[str]
    args: Sequence[str]
    """Those of pytest's arguments that the user typed."""
    last: Sequence[str] = ()
    """What follows the options, for a command that has only one test to run."""


FRONT_END = pytest.StashKey[FrontEnd]()
CANNOT_BE_PICKED = pytest.StashKey[bool]()
"""Set on an item that no command can select, so that its report suggests none."""


def rerun_command(item: pytest.Item, variation: str = "") -> str:
    config = item.config
    within_file = key_of(item)[1].partition("::")[2]
    if front_end := config.stash.get(FRONT_END, None):
        picked = () if front_end.last else ("--only", within_file)
        words, args = [*front_end.command, *picked], front_end.args
    else:
        words = ["pytest", f"{path_of(item, config.invocation_params.dir)}::{within_file}"]
        args = config.invocation_params.args
    # The variable is set where the test failed, and seldom where it is repeated.
    args = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *map(str, args)]
    left_out = _LEFT_OUT | ({"c10d_shake", "c10d_variation"} if variation else set())
    for name, typed in pytest_api.options_in(config, args):
        if name not in left_out and not name.startswith("cov_"):
            words += typed
    words += [f"--c10d-variation={variation}"] if variation else []
    return as_typed(
        [*words, f"--c10d-seed={seed_of(config)}", *(front_end.last if front_end else ())]
    )


def as_typed(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
