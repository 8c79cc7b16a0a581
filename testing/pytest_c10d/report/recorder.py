"""Collects the results of a pytest session into a `Run`."""

from collections.abc import Callable, Generator
from datetime import datetime, timezone

import pytest

from ..controller.telling import reporting
from ..marks.options import SETTINGS, seed_of
from ..protocol.remarks import remarks_of
from ..unpatched import Real
from . import baseline, environment, folding
from .records import Result, Run, Shard

NAME = "c10d-recorder"


class Recorder:
    """The plugin that follows a session, and can return its results so far at any time."""

    _session: pytest.Session

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._started = datetime.now(timezone.utc)
        self._since = Real.monotonic()
        self._running: dict[str, list[pytest.TestReport]] = {}
        self._results: list[Result] = []
        self._finished = 0
        self._notes: dict[str, None] = {}
        self._stopped_by: str | None = None
        self._failed_by: str | None = None
        self.selection = _selection_of(config)
        self.command = ("pytest", *map(str, config.invocation_params.args))
        self.shards: tuple[Shard, ...] = ()
        self.baseline: tuple[Run, str] | None = None
        """An earlier run to compare with, and the name of its file."""
        self.listeners: list[Callable[[Result, list[pytest.TestReport]], None]] = []
        """Functions that are called with each test's result and reports as the test ends."""

    def stop(self, why: str, result: Result) -> None:
        """Records a failure that ends the run, and that is not in one of the selected tests."""
        if self._stopped_by is None:
            self._stopped_by = why
            self._results.append(result)

    def run(self) -> Run:
        """Returns the record of the run so far, compared with the baseline if there is one."""
        session = self._session
        cut_short = filter(None, map(folding.fold, self._running.values()))
        stopped_by = self._stopped_by
        if stopped_by is None and session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            stopped_by = "a usage error"
        if stopped_by is None and self._finished < session.testscollected:
            stopped_by = str(session.shouldfail or session.shouldstop or "not every test was run")
        tests = (*self._results, *cut_short)
        backends = tuple(dict.fromkeys(test.backend for test in tests if test.backend))
        run = Run(
            backends=backends or self._config.stash[SETTINGS].backends,
            tests=tests,
            selected=session.testscollected,
            complete=stopped_by is None,
            stopped_by=stopped_by,
            command=self.command,
            started=self._started.isoformat(timespec="seconds"),
            seconds=round(Real.monotonic() - self._since, 1),
            environment={
                **environment.versions(),
                **environment.of_the_backends(backends, self._config.stash[SETTINGS]),
                "seed": seed_of(self._config),
            },
            notes=tuple(self._notes),
            shards=self.shards,
            failed_by=self._failed_by,
            selection=self.selection,
        )
        return baseline.compare(run, *self.baseline) if self.baseline else run

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        folding.annotate(item, call, report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """Applies the baseline's excuses, and notes a failure that no test has reported.

        A session's hook can cause such a failure, by raising or by setting the exit status.
        """
        run = self.run()
        if run.is_accepted and run.failures:
            # This comes before the other hooks, so that it shows if one of them fails the run too.
            reporting.excuse_failures(session)
        try:
            yield
        except BaseException as error:
            if getattr(error, "returncode", None) != 0:
                self._failed_by = f"a hook raised {error!r} as the session ended"
            raise
        if run.is_accepted and session.exitstatus != pytest.ExitCode.OK:
            status = int(session.exitstatus)
            self._failed_by = f"a hook or a plugin has ended it with the exit status {status}"

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._results.append(folding.of_collector(report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Gathers a test's reports, and folds them into a result after the last phase."""
        self._notes |= dict.fromkeys(remarks_of(report).get("notes", ()))
        if report.when == "setup":
            self._running[report.nodeid] = []
        reports = self._running.setdefault(report.nodeid, [])
        reports.append(report)
        if report.when in ("setup", "call"):
            return
        del self._running[report.nodeid]
        if any(str(one.outcome) == "rerun" for one in reports):
            return
        if result := folding.fold(reports):
            self._results.append(result)
            self._finished += 1
            for listener in self.listeners:
                listener(result, reports)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._stopped_by = self._stopped_by or str(excinfo.value) or "interrupted"

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._stopped_by = f"an internal error: {excinfo.exconly()}"


def _selection_of(config: pytest.Config) -> tuple[str, ...]:
    """Returns the options and the test names that leave some tests out of the run."""
    option = config.option
    chosen = []
    if option.keyword:
        chosen.append(f"-k {option.keyword!r}")
    if option.markexpr:
        chosen.append(f"-m {option.markexpr!r}")
    if option.deselect:
        chosen.append("--deselect")
    if getattr(option, "lf", False):
        chosen.append("--lf")
    return (*chosen, *(arg.partition("::")[2] for arg in config.args if "::" in arg))


def of(config: pytest.Config) -> Recorder:
    """Returns the run's recorder, and registers it on the first call.

    A run that never asks for a recorder has none.
    """
    if not config.pluginmanager.has_plugin(NAME):
        config.pluginmanager.register(Recorder(config), NAME)
    recorder = config.pluginmanager.get_plugin(NAME)
    assert isinstance(recorder, Recorder)
    return recorder
