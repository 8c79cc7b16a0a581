"""The pytest run behind each command, which ignores the current folder's pytest configuration."""

import sys
from collections.abc import Sequence
from pathlib import Path

import pytest
from rich.console import Console

from .._compat import pytest_api
from ..launch.torchrun_env import is_follower
from ..marks.options import SETTINGS
from ..report import recorder, terminal, wording
from ..report.records import Result, Run
from . import preflight
from .plugin import LAST_OWN_ARGUMENT, Target
from .progress import Meter

SUITES = Path(__file__).parent / "suites"


class Session:
    """A command's pytest run, and the plugin that replaces pytest's terminal output in that run.

    pytest's own output is kept if an option, such as `-v`, asks for something in it.
    """

    def __init__(
        self,
        console: Console,
        command: Sequence[str],
        *,
        verbose: bool | None = None,
        counts: bool = True,
        baseline: tuple[Run, str] | None = None,
    ) -> None:
        """Prepares a run of the command whose words are `command`.

        `verbose` says whether to show pytest's own output, and None leaves that to pytest's
        options. `counts` says whether to show how many of the tests are done.
        """
        self._console = console
        self._command = tuple(command)
        self._verbose = verbose
        self._counts = counts
        self._baseline = baseline
        self._done = 0
        self._failed = 0
        self._meter: Meter | None = None
        self.run: Run | None = None
        """The record of the finished run. It stays None if pytest refused its arguments."""
        self.start = ""
        """How ranks are started, and why."""
        self.properties: dict[str, dict[str, object]] = {}
        """The properties that each test recorded with `record_property`, by the test's id."""

    def main(
        self,
        tests: Sequence[str],
        target: Target,
        plugins: Sequence[object] = (),
        options: Sequence[str] = ("-p", "no:cacheprovider"),
    ) -> int:
        """Runs pytest on `tests`, which are named within `suites/`, and returns its exit status."""
        arguments = [f"{SUITES}/{name}" for name in tests]
        arguments += ["-c", str(SUITES / "pytest.ini"), f"--rootdir={SUITES}", "--noconftest"]
        arguments += ["-p", "no:randomly", "-p", f"{__package__}.plugin", *options]
        if target.backend:
            arguments.append(f"--c10d-backend={target.backend}")
        if target.setup:
            arguments.append(f"--c10d-setup={target.setup}")
        if target.device:
            arguments.append(f"--command-device={target.device}")
        arguments += [LAST_OWN_ARGUMENT, *target.pytest_args]
        try:
            return pytest.main(arguments, plugins=[self, *plugins])
        finally:
            self._end_meter()
            # The record is made again, because a later hook may have failed the run.
            self.run = self.run and self._recorder.run()

    def show_why_it_could_not_start(self) -> bool:
        """Prints the error if the backend could not start, and tells whether there was one."""
        tests = self.run.tests if self.run else ()
        failure = next((test for test in tests if test.area == preflight.AREA), None)
        if self.run and failure:
            if "\n" in (failure.detail or ""):
                terminal.say(self._console, f"\n{failure.detail}\n")
            message = wording.one_line(failure.message, 1000)
            terminal.say(self._console, f"ERROR: {self.run.stopped_by}: {message}", "bold red")
        return failure is not None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        self.start = "{} ({})".format(*config.stash[SETTINGS].initial_start)
        self._recorder = recorder.of(config)
        self._recorder.command = self._command
        self._recorder.baseline = self._baseline
        self._recorder.listeners.append(self._finished)
        is_wanted = _asks_for_pytests_output(config) if self._verbose is None else self._verbose
        self._verbose = is_wanted and not is_follower()
        if not self._verbose:
            pytest_api.silence_terminal(config)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.pytest_xdist_node_collection_finished(session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[object]) -> None:
        if ids and self._counts and not (self._verbose or self._meter):
            if not self._console.is_interactive:
                terminal.say(self._console, f"Running {len(ids)} test{'s' * (len(ids) != 1)}")
            self._meter = Meter(self._console, len(ids))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if meter := self._meter:
            failed = f", {self._failed} failed" if self._failed else ""
            name = wording.one_line(nodeid.rpartition("::")[2])
            meter.show(self._done, f"{self._done} of {meter.total} done{failed}", name)

    def pytest_internalerror(self, excrepr: object) -> None:
        if not self._verbose:
            print(wording.visible(excrepr), file=sys.stderr)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._end_meter()
        self.run = self._recorder.run()

    def _finished(self, result: Result, reports: list[pytest.TestReport]) -> None:
        self.properties[result.id] = dict(reports[-1].user_properties)
        self._done += 1
        if result.outcome == "failed":
            self._failed += 1

    def _end_meter(self) -> None:
        if self._meter:
            self._meter.close()
            self._meter = None


def _asks_for_pytests_output(config: pytest.Config) -> bool:
    option = config.option
    return bool(
        option.verbose > 0
        or option.capture == "no"
        or option.tbstyle not in ("auto", "no")
        or option.reportchars not in ("fE", "N")
        or option.durations is not None
        or option.collectonly
        or option.usepdb
        or option.showlocals
        or config.getoption("cov_source", None)
    )
