"""Tells pytest a verdict: first as the exception that ends a phase, then in that phase's report."""

import builtins
import copy
import warnings
from collections.abc import Sequence
from typing import Any

import pytest

from ..._compat import pytest_api
from ...backends import machine
from ...backends.backend import Backend
from ...diagnosis.watch import Watch
from ...diagnosis.wording import describe
from ...errors import RankCrash, RankFailure, RankHang
from ...marks import gates, known_failures
from ...protocol.remarks import LaunchReach, remark
from ...protocol.reports import InlineValue, RecordedWarning, Report
from ...protocol.trace import Line
from ...session_state.receiver import Receiver
from ...verdict import run
from ...verdict.causes import Raised
from ...verdict.decision import Expected, Verdict
from ...verdict.wording import explain
from . import rerun

HAS_USED_RANKS = pytest.StashKey[bool]()
RECEIVER = pytest.StashKey[Receiver]()
"""The config's stash key for the `Receiver`, which is set once a run with ranks has collected."""
REPRODUCE = "Reproduce with: "
REACH = pytest.StashKey[list[LaunchReach]]()
"""The stash key for how far the checks reached in each launch since the item's last report: why
NCCL's rules did not apply, and what was left unchecked."""
HAS_OWN_RULES = "its backend is not on the CPU, and has rules of its own"
"""A reason in `REACH`. The summary counts tests by their reason, so it has one wording."""
_VERDICT = pytest.StashKey[Verdict | None]()
_INLINE_VALUES = pytest.StashKey[list[InlineValue]]()
_OPT_INS: dict[str, type[RankFailure]] = {"crash": RankCrash, "hang": RankHang}


def expected_of(item: pytest.Function, backend: Backend) -> Expected:
    """Returns the failures that the item's xfail mark and the backend's known failures allow."""
    if item.config.getoption("runxfail"):
        return Expected()
    known = known_failures.covering(item, backend)
    version = machine.torch_version()
    if (mark := pytest_api.evaluated_xfail(item)) is None:
        return Expected(known=known, torch_version=version)
    named = mark.raises if isinstance(mark.raises, tuple) else (mark.raises,)
    kinds = frozenset(kind for kind, opt_in in _OPT_INS.items() if opt_in in named)
    return Expected(mark.reason, mark.raises is None, kinds, known, version)


def end_phase(item: pytest.Item, verdict: Verdict) -> None:
    """Ends a phase by raising the failure or the skip that the verdict calls for, if any.

    The item's next report will have the verdict, even if something catches the exception.
    """
    __tracebackhide__ = True
    item.stash[_VERDICT] = verdict
    if verdict.outcome == "failed":
        raise _OPT_INS.get(_kind(verdict), RankFailure)(explain(verdict)[0])
    if verdict.outcome in ("skipped", "xfailed"):
        # pytest.xfail would not do, since --runxfail disables it.
        raise _skip(verdict)


def exception_for(verdict: Verdict, config: pytest.Config, note: str = "") -> BaseException | None:
    """Returns the verdict as an exception that a test may catch, or None for a pass.

    The exception carries the verdict, which goes into the report if the exception reaches pytest.
    """
    if verdict.outcome in ("passed", "xpassed"):
        return None
    error = _skip(verdict)
    verdict = verdict._replace(notes=(*verdict.notes, note))
    if verdict.outcome != "skipped":
        error = _OPT_INS.get(_kind(verdict), RankFailure)(as_text(verdict, config))
    vars(error)["c10d_verdict"] = verdict
    return error


def as_text(verdict: Verdict, config: pytest.Config) -> str:
    """Returns the verdict's whole explanation, with its tracebacks, as plain text."""
    summary, parts = explain(verdict)
    shown = pytest_api.join_tracebacks([_revive(config, part) for part in parts], "", 0, summary)
    return str(shown).strip()


def amend(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> bool:
    """Corrects the report that pytest has made of a phase, and tells whether it had a verdict.

    A phase has no verdict if ranks had no part in it.
    """
    verdict = getattr(call.excinfo and call.excinfo.value, "c10d_verdict", None)
    verdict = verdict or item.stash.get(_VERDICT, None)
    item.stash[_VERDICT] = None
    if values := item.stash.get(_INLINE_VALUES, None):
        remark(report, inline_values=[(*value,) for value in dict.fromkeys(values)])
        values.clear()
    if reach := item.stash.get(REACH, None):
        remark(report, reach=reach)
        item.stash[REACH] = []
    if verdict or HAS_USED_RANKS in item.stash:
        remark(report, is_ranked=True)
    if verdict:
        apply(verdict, item, report)
    return verdict is not None


def apply(verdict: Verdict, item: pytest.Item, report: Any) -> None:
    """Writes a verdict into pytest's report. Only this module changes a report's outcome."""
    pytest_api.forget_xfail(item)
    if verdict.outcome == "failed":
        vars(report).pop("wasxfail", None)
    if verdict.outcome == "skipped":
        report.longrepr = verdict.result.reports[0].skip
    if verdict.outcome in ("xfailed", "xpassed"):
        report.wasxfail = verdict.reason
    if verdict.outcome not in ("failed", "xfailed"):
        return
    report.outcome = "failed" if verdict.outcome == "failed" else "skipped"
    summary, parts = explain(verdict)
    if not verdict.result.size:
        parts = list(filter(None, verdict.notes)) or [f"{item.nodeid}: {summary}"]
    elif rerun.CANNOT_BE_PICKED not in item.stash:
        parts.append(REPRODUCE + rerun.rerun_command(item))
    cause = next(iter(verdict.causes), None)
    first = cause.failures[0][1] if isinstance(cause, Raised) else None
    place = (first.path, first.lineno) if first and first.path else _place(item)
    revived = [_revive(item.config, part) for part in parts]
    report.longrepr = pytest_api.join_tracebacks(revived, *place, summary)
    remark(
        report,
        kind=_kind(verdict),
        misuse=first.misuse if first else None,
        known_failure=verdict.known.describe() if verdict.known else None,
    )


def withhold(report: pytest.TestReport | pytest.CollectReport, why: str) -> None:
    """Turns a report into a skip, since its test has needed what pretend GPUs lack."""
    vars(report).pop("wasxfail", None)
    path, line, _ = getattr(report, "location", (report.nodeid, 0, ""))
    report.outcome = "skipped"
    report.longrepr = (path, (line or 0) + 1, f"Skipped: {why}")
    remark(report, withheld=why)


def warn(text: str, line: Line) -> list[str]:
    """Issues a warning at `line`. Returns its text in a list if a filter has made it an error."""
    try:
        warnings.warn_explicit(text, RuntimeWarning, *line[:2])
    except RuntimeWarning:
        return [f"RuntimeWarning: {text}"]
    return []


def warn_of_harms(watch: Watch) -> list[str]:
    """Issues the new warnings of the rules of training, and returns those that became errors."""
    harms, watch.warnings = watch.warnings, []
    return [error for harm in harms for error in warn("\n".join(describe(harm)), harm.line)]


def fail_run(session: pytest.Session, problems: Sequence[str]) -> None:
    """Sets the session's exit status for the problems that no test can report."""
    session.exitstatus = run.exit_status(session.exitstatus, problems)


def excuse_failures(session: pytest.Session) -> None:
    """Passes a run whose failures are all in its baseline."""
    session.exitstatus = run.excused_status(session.exitstatus)


def pass_on(item: pytest.Item, by_rank: list[tuple[int, Report]], *, accept: bool = False) -> None:
    """Gives pytest the warnings, properties and session state in the ranks' reports.

    A warning or a property that several ranks have is given once. With `accept`, expecttest's
    values are passed on too. `by_rank` is left empty.
    """
    reports = [report for _, report in sorted(by_rank, key=lambda pair: pair[0])]
    by_rank.clear()
    for gathered in filter(None, (report.gathered for report in reports)):
        item.config.stash[RECEIVER].hear(gathered)
    if accept:
        values = (value for report in reports for value in report.inline_values)
        item.stash.setdefault(_INLINE_VALUES, []).extend(values)
    for entry in dict.fromkeys(entry for report in reports for entry in report.properties):
        if entry not in item.user_properties:
            item.user_properties.append(entry)
    for warning in dict.fromkeys(warning for report in reports for warning in report.warnings):
        place = {"when": "runtest", "nodeid": item.nodeid, "location": None}
        arguments = {"warning_message": _warning_message(warning), **place}
        item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)


def _skip(verdict: Verdict) -> BaseException:
    if verdict.outcome == "skipped" and (lacking := verdict.result.reports[0].unsupported):
        return gates.unsupported(lacking)
    return pytest.skip.Exception(verdict.reason)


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
    """Turns a traceback that a rank has serialized back into pytest's object.

    Text stays as it is.
    """
    if not isinstance(part, dict):
        return part
    blank = pytest.TestReport("", ("", 0, ""), {}, "failed", None, "call")
    data = config.hook.pytest_report_to_serializable(config=config, report=blank)
    data["longrepr"] = copy.deepcopy(part)
    return config.hook.pytest_report_from_serializable(config=config, data=data).longrepr
