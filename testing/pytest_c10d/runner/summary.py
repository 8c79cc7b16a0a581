"""What the run says about itself, in the header and at the end. Not in xdist's workers."""

import pytest

from ..options import DEFAULT_TIMEOUT, SETTINGS
from ..torchrun import CLUSTER
from . import edits
from .launch.local import initial_start
from .records import Expectation
from .site import seed_of


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._notes: dict[str, None] = {}
        self._expectations: list[Expectation] = []

    def pytest_report_header(self) -> str:
        settings = self._config.stash[SETTINGS]
        start, why = initial_start(settings)
        isolation = settings.isolation or ("process" if start == "fork" else "group")
        facts = [
            f"start={start} ({why})",
            f"isolation={isolation}",
            f"backend={'+'.join(settings.backends)}",
            f"deadline={settings.timeout or DEFAULT_TIMEOUT:g}s",
            f"seed={seed_of(self._config)}",
        ]
        if cluster := self._config.stash.get(CLUSTER, None):
            launched = len(cluster.seats)
            facts.append(f"torchrun={launched} processes on {cluster.hosts(launched)} host(s)")
        return f"c10d: {', '.join(facts)}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._notes |= dict.fromkeys(getattr(report, "c10d_notes", ()))
        self._expectations += [
            Expectation(*met) for met in getattr(report, "c10d_expectations", ())
        ]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # Not before: a rank started after an edit would count the file's lines differently.
        if self._expectations and not hasattr(self._config, "workerinput"):
            problems = edits.write(self._expectations)
            self._notes |= dict.fromkeys(problems)
            if problems and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for note in self._notes:
            terminalreporter.write_line(f"c10d: {note}", yellow=True)
