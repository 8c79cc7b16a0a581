"""Tells pytest a verdict: as the exception that stops its protocol, and then in its report."""

import builtins
import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pytest

from .._compat import pytest_api
from ..backends import machine
from ..backends.backend import Backend
from ..errors import RankCrash, RankFailure, RankHang
from ..marks import expectations, gates
from ..protocol.reports import Finding, Gathered, PhaseResult, RecordedWarning, Report
from ..protocol.trace import Line
from ..verdict.causes import Raised
from ..verdict.decision import Expected, Verdict
from ..verdict.wording import explain
from . import rerun

GATHERED = pytest.StashKey[list[tuple[Gathered, ...]]]()
"""On an item, until its teardown is reported: what each rank has gathered for session hooks."""
_OPT_INS: dict[str, type[RankFailure]] = {"crash": RankCrash, "hang": RankHang}


def expected_of(item: pytest.Function, backend: Backend) -> Expected:
    if item.config.getoption("runxfail"):
        return Expected()
    known, version = expectations.covering(item, backend), machine.torch_version()
    if (mark := pytest_api.evaluated_xfail(item)) is None:
        return Expected(known=known, torch_version=version)
    named = mark.raises if isinstance(mark.raises, tuple) else (mark.raises,)
    kinds = frozenset(kind for kind, opt_in in _OPT_INS.items() if opt_in in named)
    return Expected(mark.reason, mark.raises is None, kinds, known, version)


def refusal(message: str) -> Verdict:
    """A failure that is no rank's, and that no xfail mark may excuse."""
    return Verdict("failed", PhaseResult("start", 0, ()), reason=message)


def raise_for(verdict: Verdict) -> None:
    """`apply` then corrects the report that pytest makes of this."""
    __tracebackhide__ = True
    if verdict.outcome == "skipped" and (lacking := verdict.result.reports[0].unsupported):
        gates.skip_unsupported(lacking)
    if verdict.outcome in ("skipped", "xfailed"):
        # Not pytest.xfail, which --runxfail disables.
        pytest.skip(verdict.reason)
    if verdict.outcome == "failed":
        raise exception_for(verdict, explain(verdict)[0])


def exception_for(verdict: Verdict, text: str) -> RankFailure:
    return _OPT_INS.get(_kind(verdict), RankFailure)(text)


def as_text(verdict: Verdict, config: pytest.Config) -> str:
    summary, parts = explain(verdict)
    shown = pytest_api.join_tracebacks([_revive(config, part) for part in parts], "", 0, summary)
    return str(shown).strip()


def apply(verdict: Verdict, item: pytest.Item, report: Any) -> None:
    pytest_api.forget_xfail(item)
    if verdict.outcome == "skipped":
        report.longrepr = verdict.result.reports[0].skip
    if verdict.outcome in ("xfailed", "xpassed"):
        report.wasxfail = verdict.reason
    if verdict.outcome not in ("failed", "xfailed"):
        return
    report.outcome = "failed" if verdict.outcome == "failed" else "skipped"
    summary, parts = explain(verdict)
    if not verdict.result.size:
        parts = [f"{item.nodeid}: {summary}"]
    elif rerun.CANNOT_BE_PICKED not in item.stash:
        parts.append(f"Reproduce with: {rerun.rerun_command(item)}")
    cause = next(iter(verdict.causes), None)
    first = cause.failures[0][1] if isinstance(cause, Raised) else None
    place = (first.path, first.lineno) if first and first.path else _place(item)
    revived = [_revive(item.config, part) for part in parts]
    report.longrepr = pytest_api.join_tracebacks(revived, *place, summary)
    report.c10d_kind, report.c10d_misuse = _kind(verdict), first and first.misuse
    report.c10d_known = verdict.known and verdict.known.describe()


def add_problems(item: pytest.Item, report: pytest.TestReport, problems: Sequence[str]) -> None:
    """Fail a report for what went wrong outside any test, whatever else it says."""
    pytest_api.forget_xfail(item)
    parts = [*([report.longreprtext] if report.failed else []), *problems]
    summary = problems[0].partition("\n")[0]
    report.longrepr = pytest_api.join_tracebacks(parts, *_place(item), summary)
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)


def pass_on(item: pytest.Item, reports: Sequence[Report]) -> None:
    """Give pytest the ranks' properties and warnings, each distinct one once, and their state."""
    item.stash.setdefault(GATHERED, []).extend(one.gathered for one in reports if one.gathered)
    for entry in dict.fromkeys(entry for report in reports for entry in report.properties):
        if entry not in item.user_properties:
            item.user_properties.append(entry)
    for warning in dict.fromkeys(warning for report in reports for warning in report.warnings):
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": _warning_message(warning),
                "when": "runtest",
                "nodeid": item.nodeid,
                "location": None,
            }
        )


def warn(found: Sequence[tuple[str, Line]], verdict: Verdict) -> Verdict:
    """Issue the diagnosis's warnings. The test's filters may turn one into a failure."""
    for text, (path, number, _) in found:
        try:
            warnings.warn_explicit(text, RuntimeWarning, path, number)
        except RuntimeWarning:
            told = f"RuntimeWarning: {text}"
            if verdict.outcome == "failed":
                verdict = replace(verdict, notes=(*verdict.notes, told))
            elif not verdict.causes:
                verdict = Verdict("failed", verdict.result, [Finding("wrong", told)])
    return verdict


def _kind(verdict: Verdict) -> str:
    return verdict.kinds[0] if verdict.kinds else "error"


def _place(item: pytest.Item) -> tuple[str, int]:
    return str(item.path), (item.location[1] or 0) + 1


def _warning_message(warning: RecordedWarning) -> warnings.WarningMessage:
    # xdist imports a warning's class in its own controller, which cannot import test modules.
    text = warning.message
    if warning.module != "builtins":
        text = f"{warning.module}.{warning.category}: {text}"
    category = getattr(builtins, warning.builtin_base)
    return warnings.WarningMessage(category(text), category, warning.filename, warning.lineno)


def _revive(config: pytest.Config, part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    blank = pytest.TestReport("", ("", 0, ""), {}, "failed", None, "call")
    data = config.hook.pytest_report_to_serializable(config=config, report=blank)
    data["longrepr"] = copy.deepcopy(part)
    return config.hook.pytest_report_from_serializable(config=config, data=data).longrepr
