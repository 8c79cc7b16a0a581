"""The one pytest run behind each command, whatever the current folder holds."""

import sys
from collections.abc import Sequence
from pathlib import Path

import pytest
from rich.console import Console

from .. import gc_pause
from .._compat import pytest_api
from ..launch.torchrun_env import is_follower
from ..marks.options import SETTINGS
from ..report import recorder, terminal, wording
from ..report.records import Result, Run
from . import preflight
from .plugin import LAST_OWN_ARGUMENT
from .progress import Meter

SUITES = Path(__file__).parent / "suites"


class Session:
    """Stands in for pytest's terminal output, unless an option asks for something in that."""

    def __init__(
        self,
        console: Console,
        command: Sequence[str],
        *,
        verbose: bool = False,
        has_meter: bool = True,
    ) -> None:
        self._has_meter = has_meter
        self._console = console
        self._command = tuple(command)
        self._verbose = verbose
        self._meter: Meter | None = None
        self.run: Run | None = None
        """None if pytest refused its arguments."""
        self.start = ""
        """How ranks are started, and why."""
        self.properties: dict[str, dict[str, object]] = {}
        """What each test recorded, by its id."""

    def main(
        self,
        tests: Sequence[str],
        backends: Sequence[str],
        setup: str | None,
        args: Sequence[str],
        plugins: Sequence[object] = (),
    ) -> int:
        arguments = [
            *(f"{SUITES}/{name}" for name in tests),
            *("-c", str(SUITES / "pytest.ini"), f"--rootdir={SUITES}", "--noconftest"),
            *("-p", "no:cacheprovider", "-p", "no:randomly", "-p", f"{__package__}.plugin"),
            *(f"--c10d-backend={name}" for name in backends),
            *([f"--c10d-setup={setup}"] if setup else []),
            LAST_OWN_ARGUMENT,
            *args,
        ]
        # Collecting the tests is quicker without it. A follower stays in collection to the end.
        self._has_paused = gc_pause.pause()
        if is_follower():
            gc_pause.resume(self._has_paused)
        try:
            return pytest.main(arguments, plugins=[self, *plugins])
        finally:
            gc_pause.resume(self._has_paused)
            self._end_meter()

    def show_why_it_could_not_start(self) -> bool:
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
        self._recorder.listeners.append(self._finished)
        self._verbose = (self._verbose or _asks_for_pytests_output(config)) and not is_follower()
        if not self._verbose:
            pytest_api.silence_terminal(config)
            self._meter = Meter(self._console) if self._has_meter else None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._meter:
            self._meter.begin(len(session.items))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        gc_pause.freeze_and_resume(self._has_paused)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        if self._meter:
            self._meter.begin(len(ids))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._meter:
            self._meter.starting(nodeid)

    def pytest_internalerror(self, excrepr: object) -> None:
        if not self._verbose:
            print(wording.visible(excrepr), file=sys.stderr)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._end_meter()
        self.run = self._recorder.run()

    def _finished(self, result: Result, reports: list[pytest.TestReport]) -> None:
        self.properties[result.id] = dict(reports[-1].user_properties)
        if self._meter:
            self._meter.finished(result)

    def _end_meter(self) -> None:
        if self._meter:
            self._meter.end()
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
