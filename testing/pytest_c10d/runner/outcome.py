"""From a phase's result to the exception and the report that pytest expects."""

import builtins
import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pytest

from .. import _pytest_private, expectations, machine
from ..backend import Backend
from ..errors import RankCrash, RankFailure, RankHang
from ..known_failure import Kind
from . import advice
from .explain import Explanation, explain
from .judge import Judgement, Xfail, judge, unexpected_first
from .merge import merge
from .records import PhaseResult, RecordedWarning, Report
from .site import seed_of

_OPT_INS: dict[str, type[RankFailure]] = {"crash": RankCrash, "hang": RankHang}
_XFAIL = pytest.StashKey[Any]()


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "skipped", "failed", "xfailed", "xpassed"]
    reason: str = ""
    explanation: Explanation | None = None
    kind: Kind = "error"
    skip: tuple[str, int, str] | None = None

    def raise_for_pytest(self) -> None:
        """Stop pytest's protocol as the ranks' outcome would. `apply` then corrects the report."""
        __tracebackhide__ = True
        if self.status == "skipped":
            pytest.skip(self.skip[2] if self.skip else "")
        if self.status == "xfailed":
            # Not pytest.xfail, which --runxfail disables.
            pytest.skip(self.reason)
        if self.explanation:
            raise _OPT_INS.get(self.kind, RankFailure)(self.explanation.summary)

    def apply(self, item: pytest.Item, report: pytest.TestReport) -> None:
        _pytest_private.forget_xfail(item)
        if self.skip:
            report.longrepr = self.skip
        if self.status in ("xfailed", "xpassed"):
            report.wasxfail = self.reason
        if self.explanation:
            told = self.explanation
            parts = [_revive(item.config, part) for part in told.parts]
            path, lineno = told.path or str(item.path), told.lineno or (item.location[1] or 0) + 1
            report.longrepr = _pytest_private.join_tracebacks(parts, path, lineno, told.summary)
            report.c10d_kind = self.kind  # type: ignore[attr-defined]


def refusal(item: pytest.Item, message: str) -> Outcome:
    """A failure that is no rank's, and that no xfail mark may excuse."""
    text = f"{item.nodeid}: {message}"
    return Outcome("failed", explanation=Explanation(message, (text,)))


def is_green(item: pytest.Function, backend: Backend, result: PhaseResult) -> bool:
    return _judge(item, backend, result).outcome != "failed"


def _judge(item: pytest.Function, backend: Backend, result: PhaseResult) -> Judgement:
    # A defect excuses the test, not a backend that cannot even start.
    excusable = result.phase not in ("start", "join") and not item.config.getoption("runxfail")
    return judge(
        merge(result),
        phase=result.phase,
        xfail=_xfail(item) if excusable else None,
        known=expectations.covering(item, backend) if excusable else (),
        torch_version=machine.torch_version(),
    )


def weigh(item: pytest.Function, backend: Backend, result: PhaseResult) -> Outcome:
    verdict = merge(result)
    if verdict.outcome == "passed" and result.phase != "call":
        return Outcome("passed")
    judgement = _judge(item, backend, result)
    if judgement.outcome not in ("failed", "xfailed"):
        return Outcome(judgement.outcome, judgement.reason, skip=verdict.skip)
    if verdict.outcome == "passed":
        told = Explanation(judgement.reason, ())
    else:
        verdict = unexpected_first(verdict, _xfail(item), expectations.covering(item, backend))
        told = explain(verdict, result)
    closing = [judgement.reason] if judgement.outcome == "failed" and judgement.reason else []
    if item.config.getoption("usepdb", False):
        closing.append(advice.NO_DEBUGGER)
    closing.append(f"Reproduce with: {advice.rerun_command(item, seed_of(item.config))}")
    told = Explanation(told.summary, (*told.parts, *closing), told.path, told.lineno)
    kind = verdict.kinds[0] if verdict.kinds else "error"
    return Outcome(judgement.outcome, judgement.reason, told, kind)


def add_problems(item: pytest.Item, report: pytest.TestReport, problems: Sequence[str]) -> None:
    """Fail a report for what went wrong outside any test, whatever else it says."""
    _pytest_private.forget_xfail(item)
    parts = [*([report.longreprtext] if report.failed else []), *problems]
    summary = problems[0].partition("\n")[0]
    lineno = (item.location[1] or 0) + 1
    report.longrepr = _pytest_private.join_tracebacks(parts, str(item.path), lineno, summary)
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)


def pass_on(item: pytest.Item, reports: Sequence[Report]) -> None:
    """Give pytest the ranks' properties and warnings, each distinct one once."""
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


def _warning_message(warning: RecordedWarning) -> warnings.WarningMessage:
    # xdist imports a warning's class in its own controller, which cannot import test modules.
    text = warning.message
    if warning.module != "builtins":
        text = f"{warning.module}.{warning.category}: {text}"
    category = getattr(builtins, warning.builtin_base)
    return warnings.WarningMessage(category(text), category, warning.filename, warning.lineno)


def _xfail(item: pytest.Item) -> Xfail | None:
    # Kept, since pytest is made to forget it after each phase.
    mark = item.stash[_XFAIL] = _pytest_private.evaluated_xfail(item) or item.stash.get(
        _XFAIL, None
    )
    if mark is None:
        return None
    named = mark.raises if isinstance(mark.raises, tuple) else (mark.raises,)
    kinds = frozenset(kind for kind, opt_in in _OPT_INS.items() if opt_in in named)
    return Xfail(mark.reason, mark.raises is None, kinds)


def _revive(config: pytest.Config, part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    blank = pytest.TestReport("", ("", 0, ""), {}, "failed", None, "call")
    data = config.hook.pytest_report_to_serializable(config=config, report=blank)
    data["longrepr"] = copy.deepcopy(part)
    return config.hook.pytest_report_from_serializable(config=config, data=data).longrepr
