"""Builds the command that repeats a test."""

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

# The command leaves these options out. It repeats every other option, since a project's own
# options may change the verdict too.
_LEFT_OUT = {
    # These choose which tests run, and in what order.
    "keyword",
    "markexpr",
    "deselect",
    "ignore",
    "ignore_glob",
    "pyargs",
    "maxfail",
    "lf",
    "last_failed_no_failures",
    "failedfirst",
    "newfirst",
    "cacheclear",
    "stepwise",
    "stepwise_skip",
    "stepwise_reset",
    "splits",
    "group",
    # These choose which process runs a test.
    "numprocesses",
    "maxprocesses",
    "dist",
    "distload",
    "tx",
    "maxworkerrestart",
    # These choose what is shown, and which files are overwritten.
    "verbose",
    "reportchars",
    "tbstyle",
    "showlocals",
    "durations",
    "durations_min",
    "color",
    "no_header",
    "no_summary",
    "disable_warnings",
    "showcapture",
    "usepdb",
    "trace",
    "basetemp",
    "xmlpath",
    "htmlpath",
    "report_log",
    "log_file",
    "c10d_report",
    # The seed is added as the last option, whether or not the user typed it.
    "c10d_seed",
}


class FrontEnd(NamedTuple):
    """A command that runs pytest for the user, and that picks tests by name and not by path."""

    command: Sequence[str]
    args: Sequence[str]
    """The arguments for pytest that the user has typed."""
    last: Sequence[str] = ()
    """The words that follow the options, for a command that has only one test to run."""


FRONT_END = pytest.StashKey[FrontEnd]()
CANNOT_BE_PICKED = pytest.StashKey[bool]()
"""The stash key that marks an item which no command can select, so its report suggests none."""


def rerun_command(item: pytest.Item, variation: str = "") -> str:
    """Returns the command that runs only this test again, with the same options and seed."""
    config = item.config
    within_file = key_of(item)[1].partition("::")[2]
    if front_end := config.stash.get(FRONT_END, None):
        picked = () if front_end.last else ("--only", within_file)
        words = [*front_end.command, *picked]
        args = front_end.args
    else:
        words = ["pytest", f"{path_of(item, config.invocation_params.dir)}::{within_file}"]
        args = config.invocation_params.args
    # PYTEST_ADDOPTS is spelt out, since it is seldom set where the test is repeated.
    args = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *map(str, args)]
    left_out = _LEFT_OUT | ({"c10d_shake", "c10d_variation"} if variation else set())
    for name, typed in pytest_api.options_in(config, args):
        if name not in left_out and not name.startswith("cov_"):
            words += typed
    if variation:
        words.append(f"--c10d-variation={variation}")
    words.append(f"--c10d-seed={seed_of(config)}")
    if front_end:
        words += front_end.last
    return as_typed(words)


def as_typed(words: Sequence[str]) -> str:
    """Joins the words into a command line, quoted for this platform's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
