"""Weighs what went wrong in a phase against what the test expects."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ..backends.known_failure import Kind, KnownFailure
from .causes import Cause, Raised, blame, kinds_of, outcome_of
from .results import PhaseResult, Problem, RankResult

FIXED = "[XPASS(strict)]"
"""The words with which pytest begins the report of a pass that was strictly expected to fail."""
_OPT_IN = "xfail expects a hang or a crash only with raises=pytest_c10d.RankHang or RankCrash."
_KNOWN = "known failure: "
_WORST_FIRST = ("failed", "xfailed", "skipped", "xpassed", "passed")


class Expected(NamedTuple):
    """The failures that a test may have. Ranks match an xfail's `raises=` themselves."""

    xfail_reason: str | None = None
    """The reason of the test's xfail mark, or None if it has no such mark."""
    any_exception: bool = False
    kinds: frozenset[str] = frozenset()
    """The kinds of failure, of "hang" and "crash", that the xfail mark opts into."""
    known: Sequence[KnownFailure] = ()
    torch_version: str = ""


class Verdict(NamedTuple):
    """What came of one phase. It alone decides what is reported, and whether the ranks are kept."""

    outcome: Literal["passed", "skipped", "failed", "xfailed", "xpassed"]
    result: PhaseResult
    causes: Sequence[Cause] = ()
    """What went wrong, with the main cause first.

    Any cause, even an expected one, puts the ranks out of step.
    """
    consequences: Sequence[RankResult] = ()
    """The ranks that only suffered from the causes."""
    reason: str = ""
    """Why the phase was expected to fail, or why that expectation does not excuse this failure."""
    known: KnownFailure | None = None
    notes: Sequence[str] = ()

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return tuple(dict.fromkeys(kind for cause in self.causes for kind in kinds_of(cause)))


def decide(result: PhaseResult, expected: Expected) -> Verdict:
    """Returns the verdict on one phase, from what its ranks did and what the test expects."""
    if result.phase in ("start", "join"):
        # An expected failure excuses the test, but not a backend that cannot even start.
        expected = Expected()
    causes, consequences = blame(result)
    if "failed" in result.departed.values():
        # torch raises an error in the test for such an exit, and the test may expect that error.
        # So the causes only explain the exit, and do not fail the phase.
        return Verdict("passed", result, causes, consequences)
    if causes:
        return _weigh(Verdict("failed", result, causes, consequences), expected)
    if {outcome_of(known) for known in result.ranks} == {"skipped"}:
        return Verdict("skipped", result)
    return _weigh_pass(result, expected) if result.phase == "call" else Verdict("passed", result)


def refusal(message: str, report: Sequence[str] = ()) -> Verdict:
    """Returns a failing verdict that blames no rank, and that no xfail mark may excuse.

    `report` has the texts to show, if the message is only their summary.
    """
    return Verdict("failed", PhaseResult("start", 0), reason=message, notes=report)


def warned(verdict: Verdict, text: str) -> Verdict:
    """Returns the verdict with a warning of the diagnosis, which filters have made an error."""
    if verdict.outcome == "failed":
        return verdict._replace(notes=(*verdict.notes, text))
    if verdict.causes:
        return verdict
    return Verdict("failed", verdict.result, [Problem("wrong", text)])


def worst(verdicts: Iterable[Verdict | None]) -> Verdict:
    """Returns the verdict that stands for several phases: the first with the worst outcome."""
    return min(filter(None, verdicts), key=lambda one: _WORST_FIRST.index(one.outcome))


def _weigh(verdict: Verdict, expected: Expected) -> Verdict:
    """Turns a failure into an xfail if a known failure or an xfail mark excuses all its causes."""
    known = expected.known
    is_ending = verdict.result.phase in ("teardown", "leave")
    if is_ending and any(isinstance(cause, Raised) for cause in verdict.causes):
        # A backend's known failure may show as the test ends, but it does not excuse an exception
        # there, which may come from the test's fixtures.
        known = ()

    def is_expected(cause: Cause) -> bool:
        is_known = any(set(kinds_of(cause)) <= entry.kinds for entry in known)
        return is_known or _excuse(cause, expected) is not None

    # The unexpected causes come first, since they are what the reader has to see.
    verdict = verdict._replace(causes=sorted(verdict.causes, key=is_expected))
    if any(outcome_of(one) == "busy" and one.stopped != "waiting" for one in verdict.consequences):
        # A rank was stopped in the middle of its own work, and might have failed unexpectedly.
        return verdict
    for entry in known:
        if set(verdict.kinds) <= entry.kinds:
            reason = _KNOWN + entry.describe()
            return verdict._replace(outcome="xfailed", reason=reason, known=entry)
    reasons = [_excuse(cause, expected) for cause in verdict.causes]
    if None not in reasons:
        return verdict._replace(outcome="xfailed", reason=reasons[0] or "")
    if known:
        wanted = " or ".join(sorted(known[0].kinds))
        seen = " and ".join(verdict.kinds)
        reason = f"The known failure here is of kind {wanted}; this is {seen}."
        return verdict._replace(reason=reason)
    if expected.xfail_reason is not None and {"hang", "crash"} & set(verdict.kinds):
        return verdict._replace(reason=_OPT_IN)
    return verdict


def _weigh_pass(result: PhaseResult, expected: Expected) -> Verdict:
    """Returns the verdict on a call phase that passed, though it may have been expected to fail."""
    for entry in expected.known:
        if entry.is_strict(expected.torch_version):
            reason = f"fixed, so remove the known failure {entry.test!r}: {entry.reason}"
            return Verdict("failed", result, reason=f"{FIXED} {reason}")
    if unmet := [report.xpass for report in result.reports if report.xpass]:
        reason, is_strict = max(unmet, key=lambda xpass: xpass[1])
        if is_strict:
            return Verdict("failed", result, reason=f"{FIXED} {reason}")
        return Verdict("xpassed", result, reason=reason)
    if expected.known:
        return Verdict("xpassed", result, reason=_KNOWN + expected.known[0].describe())
    return Verdict("passed", result)


def _excuse(cause: Cause, expected: Expected) -> str | None:
    """Returns the reason of the xfail mark that covers a cause, or None if no mark covers it."""
    if set(kinds_of(cause)) <= expected.kinds:
        return expected.xfail_reason
    if isinstance(cause, Raised):
        reasons = [f.expected if f.kind != "crash" else None for _, f in cause.failures]
        return None if None in reasons else reasons[0]
    is_mismatch = kinds_of(cause) == ("wrong",)
    return expected.xfail_reason if is_mismatch and expected.any_exception else None
