"""The lines that this plugin adds to pytest's terminal output."""

from collections.abc import Sequence
from typing import Any

import pytest

from ..marks import marker
from ..marks.options import DEFAULT_TIMEOUT, SETTINGS, seed_of
from ..protocol.remarks import remarks_of
from ..protocol.rules import NCCL_RULES
from ..protocol.text import by_reason
from .reach import Reach


class Summary:
    """The plugin that prints the run's settings after collection, and its notes at the end.

    xdist's workers print none of these lines.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._notes: dict[str, None] = {}
        self._inline_values: list[Sequence[Any]] = []
        self._reach = Reach(
            wants_rules=not NCCL_RULES.isdisjoint(config.stash[SETTINGS].rules or ())
        )
        self._shaken: dict[str, tuple[int, str]] = {}
        """For each test, how many variations have run, or why none could."""
        self._pretended: set[str] = set()
        self._withheld: dict[str, str] = {}
        self._has_described = False
        self._has_used_ranks = False

    def pytest_report_collectionfinish(self, items: Sequence[pytest.Item]) -> list[str]:
        """Returns the line of settings if a collected test uses ranks.

        The line is not in pytest's header, which is printed before that is known.
        """
        return self._describe() if any(map(marker.uses_ranks, items)) else []

    def _describe(self) -> list[str]:
        """Returns the line of settings, unless it was shown already or the run is quiet."""
        is_quiet = self._config.getoption("verbose", 0) < 0 or self._config.getoption("no_header")
        if self._has_described or is_quiet:
            return []
        from ..launch.torchrun_env import CLUSTER

        self._has_described = True
        settings = self._config.stash[SETTINGS]
        start, why = settings.initial_start
        facts = [
            f"start={start} ({why})",
            f"isolation={settings.isolation or 'group'}",
            f"backend={'+'.join(settings.backends)}",
            f"deadline={settings.timeout or DEFAULT_TIMEOUT:g}s",
            f"seed={seed_of(self._config)}",
        ]
        if cluster := self._config.stash.get(CLUSTER, None):
            launched = len(cluster.positions)
            facts.append(f"torchrun={launched} processes on {cluster.hosts(launched)} host(s)")
        return [f"c10d: {', '.join(facts)}"]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reach.add(report)
        if shaken := remarks_of(report).get("shaken"):
            self._shaken[report.nodeid] = shaken
        if "pretend_gpus" in remarks_of(report):
            self._pretended.add(report.nodeid)
        if why := remarks_of(report).get("withheld"):
            self._withheld.setdefault(report.nodeid, why)
        self._has_used_ranks |= "is_ranked" in remarks_of(report)
        self._notes |= dict.fromkeys(remarks_of(report).get("notes", ()))
        self._inline_values += remarks_of(report).get("inline_values", ())

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Writes the values that expecttest should accept into the tests' files."""
        # The edits wait until now, since a rank started after one would count lines differently.
        if self._inline_values and not hasattr(self._config, "workerinput"):
            from ..controller.telling import reporting
            from . import expecttest_edits

            problems = expecttest_edits.write(self._inline_values)
            self._notes |= dict.fromkeys(problems)
            reporting.fail_run(session, problems)

    def lines(self) -> list[str]:
        """Returns the summary's lines, for a command that replaces pytest's output."""
        return [*self._reach.lines(), *self._on_shaking(), *self._notes]

    def _on_pretending(self) -> list[str]:
        told = f"{len(self._pretended)} test(s) were on pretend GPUs, and not on real ones"
        reasons = by_reason(self._withheld.items())
        return [told, *(f"not checked: {line}" for line in reasons)] if self._pretended else []

    def _on_shaking(self) -> list[str]:
        counts = [count for count, _ in self._shaken.values() if count]
        told = f"shook {len(counts)} test(s), under {sum(counts)} variation(s)"
        reasons = by_reason((test, why) for test, (_, why) in self._shaken.items() if why)
        return [told, *(f"not shaken: {line}" for line in reasons)] if self._shaken else []

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        # xdist's controller collects nothing, so it knows only now whether the run used ranks.
        if self._has_used_ranks:
            for line in self._describe():
                terminalreporter.write_line(line)
        for line in (*self._reach.lines(), *self._on_shaking(), *self._on_pretending()):
            terminalreporter.write_line(f"c10d: {line}")
        for note in self._notes:
            terminalreporter.write_line(f"c10d: {note}", yellow=True)


SUMMARY = pytest.StashKey[Summary]()
