"""`c10d-test run`, which runs a script on several ranks with diagnosis, and needs no tests."""

import re
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest
from rich.console import Console

from ..controller.running.script import FORMED_A_WORLD
from ..controller.telling.rerun import FRONT_END
from ..errors import Misuse, NotChecked
from ..marks.options import SETTINGS
from ..protocol.remarks import remarks_of
from ..protocol.text import count_ranks
from ..report import terminal, wording
from ..report.records import Result
from ..report.summary import SUMMARY
from ..run_ranks import launching
from ..verdict import processes
from .plugin import Target
from .run_arguments import RunArguments
from .session import Session

if TYPE_CHECKING:
    from warnings import WarningMessage

_NO_DEADLINE = 10**8
_ONE_TEST = r"1 of 1 tests(, 1 of them)?|1 test\(s\),"
_NOT_CHECKED = 5


def run(console: Console, launch: RunArguments) -> int:
    """Runs the script as the only test of a pytest session, and returns the exit status."""
    plugin = _Run(console, launch)
    late = next((word for word in launch.args if word.startswith("--c10d-")), None)
    if late:
        plugin.warn(f"{late} follows the script, so it is the script's. Put it before the script")
    command = [*launch.command, *launch.for_pytest, *launch.operands]
    session = Session(console, command, verbose=False, counts=False)
    with tempfile.TemporaryDirectory(prefix="c10d-", ignore_cleanup_errors=True) as folder:
        own = ["-p", "no:cacheprovider", "-s", f"--basetemp={folder}/run"]
        own += ["-o", f"c10d_timeout={_NO_DEADLINE}"]
        # A comparison checks the replicas and the samples itself, in more detail than these rules.
        own += ["-o", f"c10d_rules=training{' -replicas -same-samples' if launch.like else ''}"]
        target = Target("", None, None, launch.for_pytest)
        status = session.main(["running.py"], target, [plugin], own)
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if not (session.run and session.run.tests):
        return status
    return plugin.conclude(session.run.tests[-1], status)


class _Run:
    """The plugin that gives the suite's only test its body, and then prints the verdict."""

    _summary: Callable[[], list[str]]

    def __init__(self, console: Console, launch: RunArguments) -> None:
        self._console = console
        self._launch = launch
        self._not_checked: NotChecked | None = None
        self._misuse: Misuse | None = None
        self._warnings = 0
        self._pretends = False
        self._diagnosis_warnings: dict[str, None] = {}

    def warn(self, text: str) -> None:
        """Prints a warning, and counts it for the last line."""
        self._warnings += 1
        terminal.say(self._console, f"c10d: warning: {text}", "yellow")

    def conclude(self, test: Result, status: int) -> int:
        """Prints the warnings, the summary and the verdict, and returns the exit status."""
        if self._misuse:
            raise self._misuse
        for text in self._diagnosis_warnings:
            self.warn(text)
        for line in self._summary():
            told = re.sub(_ONE_TEST, "it", line.replace(f"{test.id}: ", ""))
            if not told.startswith("not compared: "):
                terminal.say(self._console, f"c10d: {told}", "yellow")
            elif test.outcome == "passed":
                self.warn(told)
        if self._not_checked:
            terminal.say(self._console, f"\n{self._not_checked.details}\n")
            self._say_last(f"NOT CHECKED: {self._not_checked.reason}", "bold yellow")
            return _NOT_CHECKED
        if test.outcome == "failed" or status:
            terminal.say(self._console, f"\n{test.detail}\n" if test.detail else "")
            cause = wording.one_line((test.message or "see above").partition("\n")[0], 300)
            self._say_last(f"FAILED: {cause.removeprefix('Failed: ').rstrip('.:')}", "bold red")
            return pytest.ExitCode.TESTS_FAILED
        if test.outcome != "passed":
            raise Misuse(f"the script was not run: {test.reason}")
        like = self._launch.like
        also = f", and trains as on {count_ranks(like)}" if like else ""
        self._say_last(f"PASSED: it ran on {count_ranks(self._launch.size)}{also}", "green")
        return status

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        stash = session.config.stash
        launch = self._launch
        stash[FRONT_END] = stash[FRONT_END]._replace(command=launch.command, last=launch.operands)
        self._pretends = stash[SETTINGS].pretend_gpus
        self._summary = stash[SUMMARY].lines

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if why_not := remarks_of(report).get("shaken", (0, ""))[1]:
            self._not_checked = processes.not_shaken(why_not)
        if why := remarks_of(report).get("withheld"):
            self._not_checked = processes.not_pretended(why)

    def pytest_warning_recorded(self, warning_message: "WarningMessage", when: str) -> None:
        if when == "runtest" and warning_message.category is RuntimeWarning:
            self._diagnosis_warnings[str(warning_message.message)] = None

    @pytest.fixture
    def launch(self, request: pytest.FixtureRequest) -> Callable[[], None]:
        """Provides the function that launches the script, as the body of the suite's only test."""
        return lambda: self._run(request.node)

    def _run(self, item: pytest.Item) -> None:
        """Launches the script, and remembers a misuse or a check that could not be made."""
        __tracebackhide__ = True
        try:
            self._start(item.config)
            # A comparison with several ranks on either side checks by itself that a world formed.
            is_looked_for = self._launch.like and max(self._launch.like, self._launch.size) > 1
            if not (item.stash[FORMED_A_WORLD] or is_looked_for):
                raise processes.no_world(self._launch.size)
        except ValueError as error:
            self._misuse = Misuse(str(error))
            raise
        except AssertionError as error:
            if isinstance(error, NotChecked):
                self._not_checked = error
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    def _start(self, config: pytest.Config) -> None:
        """Runs the script: to its end, for a number of steps, or as a comparison."""
        __tracebackhide__ = True
        launch = self._launch
        program = launching.Module(launch.script) if launch.is_a_module else launch.script
        call = launching.Call(launch.size, program, tuple(launch.args), {"nodes": launch.nodes})
        if not (launch.like or launch.steps):
            launching.script(config, call)
            return
        from ..run_ranks import recorded  # This import is late because it imports torch.

        if not launch.like:
            recorded.record(config, call, launch.steps)
            return
        like = recorded.Like(
            launch.like, tuple(launch.like_args), launch.steps, launch.rtol, launch.ignore
        )
        recorded.compare(config, call, like, lambda text: terminal.say(self._console, text, "bold"))

    def _say_last(self, text: str, style: str) -> None:
        """Prints the last line: the verdict, any use of pretend GPUs, and the count of warnings."""
        count = self._warnings
        warnings = f" {count} warning{'s' * (count > 1)}." if count else ""
        where = " It was on pretend GPUs." if self._pretends else ""
        terminal.say(self._console, f"{text}.{where}{warnings}", style)
