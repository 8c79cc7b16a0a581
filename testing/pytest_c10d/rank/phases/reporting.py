"""Turns pytest's reports and warnings in a rank into plain records."""

import builtins
import contextlib
import copy
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pytest

from ...errors import Misuse
from ...launch.files import RankFiles
from ...marks import gates
from ...marks.gates import Blocked
from ...protocol.orders import Phase
from ...protocol.reports import Failure, RecordedWarning, Report
from ...protocol.text import LONGEST_TEXT, cut
from ...unpatched import unpatched
from .. import exceptions

if TYPE_CHECKING:
    from ...backends.known_failure import Kind

_FAILURE = "c10d_failure"
_UNSUPPORTED = "c10d_unsupported"
_XPASS_STRICT = "[XPASS(strict)] "
_LONGEST_MESSAGE = 4000


def annotate(
    config: pytest.Config, report: pytest.TestReport, call: pytest.CallInfo[Any], files: RankFiles
) -> None:
    """Notes on a report the facts that only its exception can tell.

    A subtest's report inherits these notes.
    """
    expected = getattr(report, "wasxfail", None)
    setattr(report, _UNSUPPORTED, gates.unsupported_in(call))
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
    whole = config.hook.pytest_report_to_serializable(config=config, report=bare)["longrepr"]
    shortened = _shorten(whole)
    failure = Failure(
        _kind(error.value if error else None),
        cut(message, _LONGEST_MESSAGE),
        str(crash.path) if crash else "",
        crash.lineno if crash else 0,
        shortened,
        expected and cut(expected, _LONGEST_MESSAGE),
        exception=error.typename if error else "",
        misuse=str(error.value) if error and error.errisinstance(Misuse) else "",
        source=exceptions.source_of(error.value) if error else "test",
        whole_in=None if shortened == whole else _keep(report.longreprtext, files),
    )
    setattr(report, _FAILURE, failure)


def failure_of(report: pytest.TestReport) -> Failure | None:
    """Returns the failure that a report stands for, or None if it has none."""
    failure: Failure | None = getattr(report, _FAILURE, None)
    # A failed report has no noted failure if a plugin has failed it after `annotate` saw it.
    return failure or (Failure("error", cut(str(report.longrepr))) if report.failed else None)


def of_subtests(reports: Sequence[pytest.TestReport]) -> tuple[Failure, ...]:
    """Returns the failures in the subtests' reports, each with its subtest's name."""
    failed = ((report, failure_of(report)) for report in reports)
    return tuple(
        failure._replace(subtest=_subtest_name(report))
        for report, failure in failed
        if failure and not failure.message.startswith(_XPASS_STRICT)
    )


def to_record(
    phase: Phase, report: pytest.TestReport, subtests: Sequence[pytest.TestReport] = ()
) -> Report:
    """Turns pytest's report of a phase, and its subtests' reports, into a `Report` to send."""
    failures = list(of_subtests(subtests))
    if hasattr(report, _FAILURE):
        failures.append(getattr(report, _FAILURE))
    if failures:
        return Report(phase, "failed", tuple(failures))
    if report.skipped:
        assert isinstance(report.longrepr, tuple)
        path, lineno, reason = report.longrepr
        skip = (str(path), lineno, cut(reason, _LONGEST_MESSAGE))
        return Report(phase, "skipped", skip=skip, unsupported=getattr(report, _UNSUPPORTED, None))
    if report.failed:
        reason = str(report.longrepr)
        if not reason.startswith(_XPASS_STRICT):
            return Report(phase, "failed", (Failure("error", cut(reason)),))
        return Report(phase, xpass=(reason.removeprefix(_XPASS_STRICT), True))
    return Report(phase, xpass=(report.wasxfail, False) if hasattr(report, "wasxfail") else None)


def plain_properties(item: pytest.Item) -> tuple[tuple[str, object], ...]:
    """Returns the item's user properties, with any value that is not plain turned into text."""
    plain = (str, int, float, bool, type(None))
    return tuple(
        (str(name), value if type(value) in plain else str(value))
        for name, value in item.user_properties
    )


def plain_warning(warning: warnings.WarningMessage) -> RecordedWarning:
    """Returns a warning as a record that the controller can read without the warning's class."""
    category = warning.category
    base = next(cls for cls in category.__mro__ if getattr(builtins, cls.__name__, None) is cls)
    return RecordedWarning(
        cut(str(warning.message)),
        category.__module__,
        category.__qualname__,
        base.__name__ if issubclass(base, Warning) else "Warning",
        warning.filename,
        warning.lineno,
    )


def _subtest_name(report: pytest.TestReport) -> str:
    return (report.head_line or "").removeprefix(report.location[2]).strip() or "(unnamed)"


def _shorten(part: Any) -> Any:
    """Cuts each long text in a serialized traceback."""
    if isinstance(part, dict):
        return {
            key: _shorten_lines(value) if key == "lines" else _shorten(value)
            for key, value in part.items()
        }
    if isinstance(part, (list, tuple)):
        return type(part)(map(_shorten, part))
    return cut(part) if isinstance(part, str) else part


def _shorten_lines(lines: Sequence[str]) -> Sequence[str]:
    text = "\0".join(lines)
    return lines if len(text) <= LONGEST_TEXT else cut(text).split("\0")


@unpatched()
def _keep(text: str, files: RankFiles) -> str | None:
    """Appends a whole traceback to the rank's file, and returns the path, or None on an error."""
    path = files.path("exception")
    with contextlib.suppress(OSError), open(path, "a", encoding="utf-8", errors="replace") as file:
        file.write(f"{text}\n")
        return path
    return None


def _kind(error: BaseException | None) -> "Kind":
    if isinstance(error, SystemExit):
        return "crash"
    if isinstance(error, Blocked):
        return "hang"
    return "wrong" if isinstance(error, (AssertionError, pytest.fail.Exception)) else "error"
