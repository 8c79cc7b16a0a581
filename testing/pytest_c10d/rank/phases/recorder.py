"""Gathers what happens during a rank's phase, and makes the phase's report of it."""

import dataclasses
import warnings
from collections.abc import Callable, Generator, Iterable
from typing import Any, NoReturn, cast

import pytest

from ..._compat import pytest_api
from ...launch.files import RankFiles
from ...marks import shared
from ...marks.body import RETURNED
from ...protocol.orders import Phase, When
from ...protocol.reports import Failure, RecordedWarning, Report
from .. import exceptions
from . import expecttest_accept, reporting


class PhaseRecorder:
    """The plugin that records a phase's subtests, warnings and exceptions for its report."""

    def __init__(self, files: RankFiles) -> None:
        self.files = files
        self._subtests: list[pytest.TestReport] = []
        self._warnings: list[RecordedWarning] = []
        self._keeps_exceptions = False
        self.raised: dict[str, BaseException] = {}
        """The last phase's exceptions by their messages, which are kept only for `--pdb`."""

    def begin(self, *, keep_exceptions: bool) -> None:
        """Forgets the last phase's subtests and exceptions, as a new phase begins."""
        self._keeps_exceptions = keep_exceptions
        self._subtests.clear()
        self.raised.clear()

    def report(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Report:
        """Returns the report of a setup, call or teardown, made through pytest's hooks."""
        when = cast("When", call.when)
        report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        record = reporting.to_record(when, report, self._subtests)
        if call.excinfo and any(failure.source != "test" for failure in record.failures):
            first = _failures(item, when, exceptions.displaced_by(call.excinfo.value))
            record = dataclasses.replace(record, failures=(*first, *record.failures))
        returned = item.stash.get(RETURNED, None) if when == "call" else None
        return dataclasses.replace(
            record, inline_values=expecttest_accept.take(), returned=returned
        )

    def report_privately(
        self, item: pytest.Item, phase: Phase, call: pytest.CallInfo[None]
    ) -> Report:
        """Returns the report of a join or a leave.

        These are not pytest's phases, so no plugin is told of them.
        """
        if call.excinfo is None:
            return Report(phase)
        report = pytest.TestReport.from_item_and_call(item, call)
        reporting.annotate(item.config, report, call, self.files)
        return reporting.to_record(phase, report)

    def failed_subtests(self) -> tuple[Failure, ...]:
        return reporting.of_subtests(self._subtests)

    def failures_so_far(self, item: pytest.Item, when: When, thread: int) -> tuple[Failure, ...]:
        """Returns the failures of a phase that `thread` has not finished yet."""
        errors = pytest_api.recorded_errors(item) + exceptions.unwinding(thread)
        return self.failed_subtests() + _failures(item, when, errors)

    def take_warnings(self) -> tuple[RecordedWarning, ...]:
        recorded, self._warnings = self._warnings, []
        return tuple(recorded)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        reporting.annotate(item.config, report, call, self.files)
        if self._keeps_exceptions and call.excinfo:
            failure = reporting.failure_of(report)
            self.raised.setdefault(failure.message if failure else "", call.excinfo.value)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: "pytest.FixtureDef[Any]") -> None:
        __tracebackhide__ = True
        shared.refuse_to_run(fixturedef)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Records a subtest's report. No other report is logged in a rank."""
        self._subtests.append(report)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self._warnings.append(reporting.plain_warning(warning_message))


def _failures(
    item: pytest.Item, when: When, errors: Iterable[BaseException]
) -> tuple[Failure, ...]:
    """Returns the failures that these exceptions would have been, had they reached pytest."""
    calls = (pytest.CallInfo.from_call(_raising(error), when) for error in errors)
    reports = (item.ihook.pytest_runtest_makereport(item=item, call=call) for call in calls)
    failures = filter(None, map(reporting.failure_of, reports))
    return tuple(failure._replace(is_unwinding=True) for failure in failures)


def _raising(error: BaseException) -> Callable[[], None]:
    def raise_it() -> NoReturn:
        __tracebackhide__ = True
        raise error

    return raise_it
