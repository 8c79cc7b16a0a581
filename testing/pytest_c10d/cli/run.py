"""`c10d-test run`: a script on several ranks with diagnosis, for someone who has no tests."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pytest
from rich.console import Console

from ..controller.telling.rerun import FRONT_END
from ..errors import Misuse
from ..report import terminal
from ..report.summary import SUMMARY
from .plugin import Target
from .session import Session

_NO_DEADLINE = 10**8
_ONE_TEST = r"1 of 1 tests(, 1 of them)?|1 test\(s\),"


class Launch(NamedTuple):
    """What to run."""

    size: int
    script: str
    args: Sequence[str]
    nodes: int | None
    like: int | None

    @property
    def command(self) -> list[str]:
        chosen = (("--like", self.like), ("--nodes", self.nodes))
        return ["c10d-test", "run", *(f"{name}={value}" for name, value in chosen if value)]

    @property
    def operands(self) -> list[str]:
        return [str(self.size), self.script, *self.args]


def run(console: Console, launch: Launch, options: Sequence[str]) -> int:
    if not os.path.isfile(launch.script):
        raise Misuse(f"there is no script at {launch.script}")
    if launch.size % (launch.nodes or 1):
        raise Misuse(f"--nodes {launch.nodes} does not divide {launch.size} ranks evenly")
    command = [*launch.command, *options, *launch.operands]
    session, plugin = Session(console, command, verbose=False, counts=False), _Run(console, launch)
    with tempfile.TemporaryDirectory(prefix="c10d-", ignore_cleanup_errors=True) as folder:
        own = ["-p", "no:cacheprovider", "-s", f"--basetemp={folder}/run"]
        own += ["-o", f"c10d_timeout={_NO_DEADLINE}"]
        status = session.main(["running.py"], Target("", None, None, options), [plugin], own)
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    tests = session.run.tests if session.run else ()
    for test in tests:
        for line in plugin.summary():
            told = line.replace(f"{test.id}: ", "")
            terminal.say(console, f"c10d: {re.sub(_ONE_TEST, 'it', told)}", "yellow")
        if test.outcome == "passed":
            like = f", and trains as on {_ranks(launch.like)}" if launch.like else ""
            terminal.say(console, f"PASSED: it ran on {_ranks(launch.size)}{like}.", "green")
        elif test.outcome == "failed":
            terminal.say(console, f"\n{test.detail}\n")
            terminal.say(console, "FAILED", "bold red")
        else:
            raise Misuse(f"the script was not run: {test.reason}")
    return status


class _Run:
    """The plugin that gives the suite's one test its body."""

    summary: Callable[[], list[str]]

    def __init__(self, console: Console, launch: Launch) -> None:
        self._console, self._launch = console, launch

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        stash, launch = session.config.stash, self._launch
        stash[FRONT_END] = stash[FRONT_END]._replace(command=launch.command, last=launch.operands)
        self.summary = stash[SUMMARY].lines

    @pytest.fixture
    def launch(self) -> Callable[[Any], None]:
        return self._run

    def _run(self, run_ranks: Any) -> None:
        __tracebackhide__ = True
        size, script, args, nodes, like = self._launch
        program = (script, *args)
        if like is None:
            run_ranks.script(size, *program, nodes=nodes)
            return
        terminal.say(self._console, f"The reference, on {_ranks(like)}:", "bold")
        reference = run_ranks.record(like, *program)
        terminal.say(self._console, f"On {_ranks(size)}:", "bold")
        try:
            run_ranks.record(size, *program, nodes=nodes).assert_trains_like(reference)
        except AssertionError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None


def _ranks(count: int) -> str:
    return f"{count} rank{'s' * (count != 1)}"
