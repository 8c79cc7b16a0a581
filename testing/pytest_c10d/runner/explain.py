"""The words of a failure report."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..diagnosis.records import Finding
from ..words import name_ranks
from .merge import Cause, Ended, Raised, Silent, SomeSkipped, Verdict
from .records import Exited, PhaseResult, RankResult

_DOING = {
    "start": "while starting",
    "join": "while setting up the backend and its group",
    "setup": "in setup",
    "call": "in the test",
    "teardown": "in teardown",
    "leave": "while destroying its groups and ending",
}
_WINDOWS_STATUSES = {
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC0000094: "integer division by zero",
    0xC00000FD: "stack overflow",
    0xC0000135: "DLL not found",
    0xC000013A: "Ctrl-C",
    0xC0000374: "heap corruption",
    0xC0000409: "abort or stack buffer overrun",
}


@dataclass(frozen=True)
class Explanation:
    summary: str
    """The first cause, for the short test summary."""
    parts: tuple[Any, ...]
    """Text and serialized tracebacks, in the order in which to show them."""
    path: str = ""
    lineno: int = 0


def explain(verdict: Verdict, phase: PhaseResult) -> Explanation:
    told = [_tell(cause, phase) for cause in verdict.causes]
    parts = [part for explanation in told for part in explanation.parts]
    if verdict.consequences:
        parts.append(_consequences(verdict.consequences))
    parts.extend(phase.notes)
    return Explanation(told[0].summary, tuple(parts), told[0].path, told[0].lineno)


def describe_exit(exited: Exited) -> str:
    status = exited.status
    if status is None:
        return f"was lost: {exited.note}"
    if status < 0:
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"
    if status >= 0x80000000:
        return f"crashed with 0x{status:08X} ({_WINDOWS_STATUSES.get(status, 'Windows status')})"
    return f"exited with code {status}"


def _tell(cause: Cause, phase: PhaseResult) -> Explanation:
    doing = _DOING[phase.phase]
    if isinstance(cause, Raised):
        return _raised(cause, doing)
    if isinstance(cause, Finding):
        return _text(cause.headline, cause.detail)
    who = name_ranks(result.rank for result in cause.results)
    if isinstance(cause, Ended):
        exited = cause.results[0].exited
        assert exited is not None
        how, _, more = describe_exit(exited).partition("\n")
        stacks = _stacks([result for result in cause.results if result.stack])
        return _text(f"{who} {how} {doing}" if not more else f"{who} {how}", more, stacks)
    if isinstance(cause, SomeSkipped):
        reasons = {r.report.skip[2]: None for r in cause.results if r.report and r.report.skip}
        return _text(
            f"only {who} skipped: {'; '.join(reasons).replace('Skipped: ', '')}",
            "A test is skipped only if every rank skips it.",
        )
    return _silent(cause, phase)


def _text(headline: str, *details: str) -> Explanation:
    return Explanation(headline, (headline, *filter(None, details)))


def _raised(cause: Raised, doing: str) -> Explanation:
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
    others: dict[str, list[int]] = {}
    for rank, failure in cause.failures:
        if failure.message != shown.message:
            others.setdefault(failure.message, []).append(rank)
    if others:
        lines = (f"  {name_ranks(ranks)}: {_indent(text)}" for text, ranks in others.items())
        parts.append("\n".join(["With other values on:", *lines]))
    return Explanation(f"{who}: {shown.message}", tuple(parts), shown.path, shown.lineno)


def _silent(cause: Silent, phase: PhaseResult) -> Explanation:
    who = name_ranks(result.rank for result in cause.results)
    if phase.expired is None:
        headline = f"{who} gave no report {_DOING[phase.phase]}"
    else:
        limit = "limit" if phase.phase in ("start", "join") else "deadline"
        headline = (
            f"timed out: the {limit} of {phase.expired:g} s passed with {who} still busy "
            f"{_DOING[phase.phase]}"
        )
    done = {result.rank for result in phase.ranks if result.report and not result.stopped}
    finished = f"{name_ranks(done)} had finished this phase." if done else ""
    return _text(headline, _stacks(cause.results), finished)


def _stacks(results: Iterable[RankResult]) -> str:
    alike: dict[str, list[int]] = {}
    for result in results:
        alike.setdefault(result.stack, []).append(result.rank)
    return "\n\n".join(
        f"Stack of {name_ranks(ranks)}:\n{stack}"
        if stack
        else f"{name_ranks(ranks)} left no stack."
        for stack, ranks in alike.items()
    )


def _consequences(results: Iterable[RankResult]) -> str:
    alike: dict[str, list[int]] = {}
    for result in results:
        if result.report and result.report.failures:
            what = result.report.failures[0].message.partition("\n")[0]
        else:
            what = "was still busy, and was stopped"
        alike.setdefault(what, []).append(result.rank)
    lines = (f"  {name_ranks(ranks)}: {what}" for what, ranks in alike.items())
    return "\n".join(["As a consequence:", *lines])


def _indent(text: str) -> str:
    return text.replace("\n", "\n    ")
