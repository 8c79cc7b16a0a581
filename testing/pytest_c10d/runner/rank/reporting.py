"""Turns pytest's reports and warnings in a rank into plain records."""

import builtins
import copy
import warnings
from collections.abc import Sequence
from typing import Any

import pytest

from ..records import Failure, Phase, RecordedWarning, Report

_FAILURE = "c10d_failure"
_XPASS_STRICT = "[XPASS(strict)] "
_LONGEST_MESSAGE = 4000


def annotate(config: pytest.Config, report: pytest.TestReport, call: pytest.CallInfo[Any]) -> None:
    """Note on a report what only its exception can tell. A subtest's report inherits it."""
    expected = getattr(report, "wasxfail", None)
    if report.passed or (report.skipped and expected is None):
        return
    crash = getattr(report.longrepr, "reprcrash", None)
    error = call.excinfo
    if error is None and str(report.longrepr).startswith(_XPASS_STRICT):
        return
    # A plugin can fail a report that has no exception.
    message = str(report.longrepr)
    if error is not None:
        message = crash.message if crash else error.exconly(tryshort=True)
        if isinstance(error.value, pytest.FixtureLookupError):
            message = f"fixture {error.value.argname!r} not found"
    bare = copy.copy(report)
    bare.user_properties = []
    failure = Failure(
        _kind(error.value if error else None),
        message if len(message) <= _LONGEST_MESSAGE else message[:_LONGEST_MESSAGE] + " ...",
        str(crash.path) if crash else "",
        crash.lineno if crash else 0,
        config.hook.pytest_report_to_serializable(config=config, report=bare)["longrepr"],
        expected,
    )
    setattr(report, _FAILURE, failure)


def to_record(
    phase: Phase, report: pytest.TestReport, subtests: Sequence[pytest.TestReport] = ()
) -> Report:
    failures = [_of_subtest(subtest) for subtest in subtests if hasattr(subtest, _FAILURE)]
    if hasattr(report, _FAILURE):
        failures.append(getattr(report, _FAILURE))
    if failures:
        return Report(phase, "failed", tuple(failures))
    if report.skipped:
        assert isinstance(report.longrepr, tuple)
        path, lineno, reason = report.longrepr
        return Report(phase, "skipped", skip=(str(path), lineno, reason))
    if report.failed:
        reason = str(report.longrepr)
        if not reason.startswith(_XPASS_STRICT):
            return Report(phase, "failed", (Failure("error", reason),))
        return Report(phase, xpass=(reason.removeprefix(_XPASS_STRICT), True))
    return Report(phase, xpass=(report.wasxfail, False) if hasattr(report, "wasxfail") else None)


def plain_properties(item: pytest.Item) -> tuple[tuple[str, object], ...]:
    plain = (str, int, float, bool, type(None))
    return tuple(
        (str(name), value if type(value) in plain else str(value))
        for name, value in item.user_properties
    )


def plain_warning(warning: warnings.WarningMessage) -> RecordedWarning:
    category = warning.category
    base = next(cls for cls in category.__mro__ if getattr(builtins, cls.__name__, None) is cls)
    return RecordedWarning(
        str(warning.message),
        category.__module__,
        category.__qualname__,
        base.__name__ if issubclass(base, Warning) else "Warning",
        warning.filename,
        warning.lineno,
    )


def _of_subtest(report: pytest.TestReport) -> Failure:
    failure: Failure = getattr(report, _FAILURE)
    name = (report.head_line or "").removeprefix(report.location[2]).strip()
    return Failure(**{**vars(failure), "subtest": name or "(unnamed)"})


def _kind(error: BaseException | None) -> Any:
    if isinstance(error, SystemExit):
        return "crash"
    return "wrong" if isinstance(error, (AssertionError, pytest.fail.Exception)) else "error"
