"""Folds pytest's reports of a test's phases into one `Result`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import pytest

from ..errors import Misuse
from ..marks import gates, marker
from ..protocol.remarks import Labels, remark, remarks_of
from ..protocol.text import cut
from ..verdict.decision import FIXED
from .records import Result

_BASES = "pytest_c10d.common."


def annotate(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
    """Adds to a report what only the item knows, since xdist passes on nothing but reports."""
    if call.excinfo and "kind" not in remarks_of(report):
        is_wrong = call.excinfo.errisinstance((AssertionError, pytest.fail.Exception))
        remark(report, kind="wrong" if is_wrong and call.when == "call" else "error")
    remark(report, unsupported=gates.unsupported_in(call))
    if call.when == "setup":
        remark(report, labels=_labels(item))


def fold(reports: Sequence[pytest.TestReport]) -> Result | None:
    """Returns the result of a test, from the reports of its phases.

    Returns None for a test that was cut short before its outcome was known.
    """
    # A real failure, in a teardown for example, matters more than a known failure that now passes.
    failures = (report for report in reports if report.failed)
    failed = min(failures, key=lambda report: _message(report).startswith(FIXED), default=None)
    skipped = next((report for report in reports if report.skipped), None)
    in_its_file = Labels(area=reports[0].nodeid.partition("::")[0])
    result = Result(
        reports[0].nodeid,
        "passed",
        seconds=round(sum(report.duration for report in reports), 3),
        pretend_gpus=any("pretend_gpus" in remarks_of(report) for report in reports) or None,
        **remarks_of(reports[0]).get("labels", in_its_file),
    )
    if failed:
        return dataclasses.replace(result, outcome="failed", **_failure(failed, reports[-1]))
    phases = {report.when for report in reports}
    # A test goes on after a skipped subtest, so it may have both a skipped and a passed report.
    called = any(report.when == "call" and report.passed for report in reports)
    if skipped and hasattr(skipped, "wasxfail"):
        reason = remarks_of(skipped).get("known_failure") or skipped.wasxfail
        failure = _failure(skipped, reports[-1])
        return dataclasses.replace(result, outcome="known_failure", reason=reason, **failure)
    if skipped and (not called or "withheld" in remarks_of(skipped)):
        return _skip(result, skipped)
    return result if called and "teardown" in phases else None


def of_collector(report: pytest.CollectReport) -> Result:
    """Returns the result for a file that could not be collected, or that skipped itself."""
    result = Result(report.nodeid, "failed", area=report.nodeid.partition("::")[0])
    if report.skipped:
        return _skip(result, report)
    last_line = report.longreprtext.strip().rpartition("\n")[2].removeprefix("E ").strip()
    message = f"could not be collected: {last_line}"
    return dataclasses.replace(result, kind="error", message=message, detail=report.longreprtext)


def _skip(result: Result, report: pytest.TestReport | pytest.CollectReport) -> Result:
    """Returns the result marked as unsupported or as skipped, with the report's reason."""
    told = report.longrepr[2] if isinstance(report.longrepr, (tuple, list)) else report.longreprtext
    reason = told.removeprefix("Skipped: ")
    if lacking := remarks_of(report).get("unsupported"):
        return dataclasses.replace(result, outcome="unsupported", reason=lacking)
    return dataclasses.replace(result, outcome="skipped", reason=reason)


def _failure(report: pytest.TestReport, last: pytest.TestReport) -> dict[str, Any]:
    """Returns the `kind`, `message` and `detail` of a failure. `last` has the captured output."""
    text = report.longreprtext
    output = [f"--- {title} ---\n{content.rstrip()}" for title, content in last.sections]
    # xdist names no phase when its worker died.
    has_phase = report.when in ("setup", "call", "teardown")
    kind = remarks_of(report).get("kind", "error" if has_phase else "crash")
    message = _message(report)
    return {
        "kind": "fixed" if message.startswith(FIXED) else kind,
        "message": cut(message, 4000),
        "detail": "\n\n".join([text if "is_ranked" in remarks_of(report) else cut(text), *output]),
    }


def _message(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message) if crash else report.longreprtext.partition("\n")[0]


def _labels(item: pytest.Item) -> Labels:
    """Returns the values that place a test in a report's tables, such as its dtype."""
    labels = Labels(area=_area(item))
    given = item.callspec.params if hasattr(item, "callspec") else {}
    for name in ("operation", "dtype", "reduce_op"):
        if isinstance(given.get(name), str):
            labels[name] = given[name]
    try:
        case = marker.case_of(item) if marker.is_ranked(item) else None
    except Misuse:
        case = None
    if case:
        labels["backend"] = case.backend.name
        labels["world_size"] = case.size
    return labels


def _area(item: pytest.Item) -> str:
    """Returns a test's area: the topic for a test of the bases, and the file for any other."""
    module = getattr(getattr(item, "function", None), "__module__", None) or ""
    if not module.startswith(_BASES):
        return item.nodeid.partition("::")[0]
    base, _, topic = module.removeprefix(_BASES).partition(".")
    return (topic if base == "comm" and topic else base).replace("_", " ")
