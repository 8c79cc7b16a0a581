"""Turns a verdict into the words of a failure report."""

from collections.abc import Iterable
from typing import Any

from ..diagnosis.findings import Finding
from ..diagnosis.wording import describe
from ..protocol.text import alike, name_ranks
from .causes import Cause, Ended, Raised, SomeSkipped
from .decision import Verdict
from .notes import notes_on
from .results import PhaseResult, Problem, RankResult

_DOING = {
    "start": "while starting",
    "join": "while setting up the backend and its group",
    "setup": "in setup",
    "call": "in the test",
    "teardown": "in teardown",
    "leave": "while destroying its groups and ending",
}


def explain(verdict: Verdict) -> tuple[str, list[Any]]:
    """Returns the main cause's line for the short summary, and the texts and tracebacks to show."""
    told = [_tell(cause, verdict.result) for cause in verdict.causes]
    parts = [part for _, several in told for part in several]
    if verdict.consequences:
        parts.append(_consequences(verdict.consequences))
    reason = verdict.reason if verdict.outcome == "failed" else ""
    parts += [*notes_on(verdict), *verdict.notes, reason]
    headline = told[0][0] if told else verdict.reason
    return headline, list(filter(None, parts))


def _tell(cause: Cause, phase: PhaseResult) -> tuple[str, list[Any]]:
    """Returns the headline of one cause, and the texts and tracebacks that show it in full."""
    doing = _DOING[phase.phase]
    if isinstance(cause, Raised):
        return _raised(cause, doing)
    if isinstance(cause, Finding):
        return _text(*describe(cause))
    if isinstance(cause, Problem):
        return _text(cause.headline, cause.detail)
    who = name_ranks(result.rank for result in cause.results)
    if isinstance(cause, Ended):
        assert cause.results[0].exited is not None
        how, _, more = cause.results[0].exited.describe().partition("\n")
        stacks = _stacks([result for result in cause.results if result.stack])
        return _text(f"{who} {how} {doing}" if not more else f"{who} {how}", more, stacks)
    if isinstance(cause, SomeSkipped):
        reasons = {r.report.skip[2]: None for r in cause.results if r.report and r.report.skip}
        return _text(
            f"only {who} skipped: {'; '.join(reasons).replace('Skipped: ', '')}",
            "A test is skipped only if every rank skips it.",
        )
    headline = f"{who} gave no report {doing}"
    if phase.expired is not None:
        limit = "limit" if phase.phase in ("start", "join") else "deadline"
        headline = f"timed out: the {limit} of {phase.expired:g} s passed with {who} still busy "
        headline += doing
    done = {result.rank for result in phase.ranks if result.report and not result.stopped}
    finished = f"{name_ranks(done)} had finished this phase." if done else ""
    return _text(headline, _stacks(cause.results), finished)


def _text(headline: str, *details: str) -> tuple[str, list[Any]]:
    return headline, [headline, *details]


def _raised(cause: Raised, doing: str) -> tuple[str, list[Any]]:
    shown_rank, shown = cause.failures[0]
    who = name_ranks(cause.ranks)
    where = f"in subtest {shown.subtest}" if shown.subtest else doing
    heading = f"{who} failed {where}"
    if shown.is_unwinding:
        heading += ", and was then held up while cleaning up"
    if len(cause.ranks) > 1:
        heading += f"; this is rank {shown_rank}'s traceback"
    parts = [f"{heading}:", shown.traceback or shown.message]
    if shown.whole_in:
        parts.append(f"That was cut; the whole is in {shown.whole_in}")
    others = alike((n, it.message) for n, it in cause.failures if it.message != shown.message)
    if others:
        lines = (
            f"  {name_ranks(ranks)}: {text}".replace("\n", "\n    ")
            for text, ranks in others.items()
        )
        parts.append("\n".join(["With other values on:", *lines]))
    return f"{who}: {shown.message}", parts


def _stacks(results: Iterable[RankResult]) -> str:
    return "\n\n".join(
        f"Stack of {name_ranks(ranks)}:\n{stack}"
        if stack
        else f"{name_ranks(ranks)} left no stack."
        for stack, ranks in alike((result.rank, result.stack) for result in results).items()
    )


def _consequences(results: Iterable[RankResult]) -> str:
    def fate(result: RankResult) -> str:
        if result.report and result.report.failures:
            return result.report.failures[0].message.partition("\n")[0]
        return "was still busy, and was stopped"

    fates = alike((result.rank, fate(result)) for result in results)
    return "As a consequence:" + "".join(f"\n  {name_ranks(r)}: {it}" for it, r in fates.items())
