"""A verdict weighed against xfail marks and known failures. Pure, like the merge."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..diagnosis.records import Finding
from ..known_failure import KnownFailure
from .merge import Cause, Raised, Verdict, kinds_of
from .records import Phase


@dataclass(frozen=True)
class Xfail:
    """An xfail mark, as far as the controller has to judge it: ranks match `raises=` themselves."""

    reason: str
    any_exception: bool
    kinds: frozenset[str]
    """The hangs and crashes that it opts into."""


@dataclass(frozen=True)
class Judgement:
    outcome: Literal["passed", "skipped", "failed", "xfailed", "xpassed"]
    reason: str = ""
    """Why it was expected to fail, or why that expectation does not excuse it."""


def judge(
    verdict: Verdict,
    *,
    phase: Phase,
    xfail: Xfail | None = None,
    known: Sequence[KnownFailure] = (),
    torch_version: str = "",
) -> Judgement:
    if verdict.outcome == "skipped":
        return Judgement("skipped")
    if verdict.outcome == "passed":
        return (
            _judge_pass(verdict, known, torch_version) if phase == "call" else Judgement("passed")
        )
    if verdict.is_cut_short:
        return Judgement("failed")
    if phase in ("teardown", "leave") and any(isinstance(c, Raised) for c in verdict.causes):
        # A backend's defect may show as it ends, but does not answer for the test's fixtures.
        known = ()
    for entry in known:
        if set(verdict.kinds) <= entry.kinds:
            return Judgement("xfailed", _describe(entry))
    reasons = [_excuse(cause, xfail) for cause in verdict.causes]
    if None not in reasons:
        return Judgement("xfailed", reasons[0] or "")
    if known:
        expected, seen = " or ".join(sorted(known[0].kinds)), " and ".join(verdict.kinds)
        return Judgement("failed", f"The known failure here is of kind {expected}; this is {seen}.")
    if xfail and {"hang", "crash"} & set(verdict.kinds):
        return Judgement(
            "failed",
            "xfail expects a hang or a crash only with raises=pytest_c10d.RankHang or RankCrash.",
        )
    return Judgement("failed")


def unexpected_first(
    verdict: Verdict, xfail: Xfail | None, known: Sequence[KnownFailure]
) -> Verdict:
    """What nobody expected is what the reader has to see."""

    def is_expected(cause: Cause) -> bool:
        is_known = any(set(kinds_of(cause)) <= entry.kinds for entry in known)
        return is_known or _excuse(cause, xfail) is not None

    return dataclasses.replace(verdict, causes=tuple(sorted(verdict.causes, key=is_expected)))


def _judge_pass(verdict: Verdict, known: Sequence[KnownFailure], torch_version: str) -> Judgement:
    for entry in known:
        if entry.is_strict(torch_version):
            return Judgement(
                "failed",
                f"[XPASS(strict)] passed, so remove the known failure {entry.test!r}: "
                f"{entry.reason}",
            )
    if verdict.xpass:
        reason, strict = verdict.xpass
        if strict:
            return Judgement("failed", f"[XPASS(strict)] {reason}")
        return Judgement("xpassed", reason)
    return Judgement("xpassed", _describe(known[0])) if known else Judgement("passed")


def _excuse(cause: Cause, xfail: Xfail | None) -> str | None:
    if xfail and set(kinds_of(cause)) <= xfail.kinds:
        return xfail.reason
    if isinstance(cause, Raised):
        reasons = [f.expected if f.kind != "crash" else None for _, f in cause.failures]
        return None if None in reasons else reasons[0]
    if isinstance(cause, Finding) and cause.kind == "wrong" and xfail and xfail.any_exception:
        return xfail.reason
    return None


def _describe(entry: KnownFailure) -> str:
    return f"known failure: {entry.reason}" + (f" ({entry.link})" if entry.link else "")
