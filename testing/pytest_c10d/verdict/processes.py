"""Verdicts on processes that send no reports: scripts, and processes that are only watched."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..diagnosis.findings import Deadlock, Finding
from ..errors import NotChecked
from ..protocol.reports import Exited, Failure, Report
from ..protocol.text import alike, cut, name_ranks
from .decision import Expected, Verdict, decide
from .results import Evidence, PhaseResult, RankResult

HOW_TO_FORM_A_WORLD = (
    "Many scripts go distributed only if they find a GPU. Give this one pretend GPUs, with "
    "--pretend-gpus or pretend_gpus=True, or have it call init_process_group on a CPU too."
)
_SECONDS_FOR_THE_CAUSE = 2.5
_FOR_AN_EXCEPTION = Exited(1)


class End(NamedTuple):
    """One rank of a script, as it was when the launch ended or was given up."""

    rank: int
    exited: Exited | None
    """How the rank's process ended, or None if it was still running."""
    failure: Failure | None = None
    stack: str = ""

    @property
    def has_failed(self) -> bool:
        return bool(self.failure) or self.exited not in (None, Exited(0))


def seconds_left_to_the_rest(ends: Sequence[End]) -> float | None:
    """Returns how long the other ranks may run once these have exited, or None for no limit.

    torchrun ends the others as soon as one rank has failed. But if the failed ranks have only lost
    a peer, that peer gets a moment to exit, since its exit tells the cause.
    """
    failed = [end for end in ends if end.has_failed]
    if not failed:
        return None
    return _SECONDS_FOR_THE_CAUSE if all(map(_has_lost_a_peer, failed)) else 0


def of_a_script(
    ends: Sequence[End],
    expected: Expected,
    *,
    finding: Finding | None = None,
    left_waiting: Deadlock | None = None,
    expired: float | None = None,
    evidence: Evidence | None = None,
) -> Verdict:
    """Returns the verdict on one launch of a script.

    `left_waiting` has the calls that raised because their peers had finished without matching them.
    """
    failed = [end for end in ends if end.has_failed]
    if not finding and all(map(_has_lost_a_peer, failed)):
        finding = left_waiting
    ranks = tuple(_result_of(end, is_late=expired is not None) for end in ends)
    return decide(
        PhaseResult("call", len(ends), ranks, expired, finding, evidence=evidence), expected
    )


def of_the_watched(
    size: int, finding: Finding, expected: Expected, notes: Sequence[str]
) -> Verdict:
    """Returns the verdict on a finding in watched processes.

    The finding counts against the test, however the test has judged the way that its processes
    ended.
    """
    ranks = tuple(RankResult(rank, Report("call")) for rank in range(size))
    return decide(PhaseResult("call", size, ranks, finding=finding), expected)._replace(notes=notes)


def no_world(size: int) -> NotChecked:
    """Returns the error that replaces the pass of a script whose ranks never formed a world."""
    reason = f"the ranks never formed a world of {size}, so nothing distributed ran"
    return NotChecked(reason, HOW_TO_FORM_A_WORLD)


def not_shaken(why: str) -> NotChecked:
    """Returns the error that replaces the pass of a script which could not be shaken."""
    advice = "It has passed one plain run. To be shaken, it must be able to start afresh each time."
    return NotChecked(f"it was not shaken, since {why}", advice)


def not_pretended(why: str) -> NotChecked:
    """Returns the error that replaces the verdict on a script which has needed a real GPU."""
    advice = (
        "That is a limit of pretend GPUs, and no fault of the script. Turn that part off, if the "
        "script has an option for it, or run it on real GPUs."
    )
    return NotChecked(why.rstrip("."), advice)


def notes_on(tracebacks: Mapping[int, str]) -> list[str]:
    """Returns a note for each distinct traceback, which names the ranks that raised it."""
    raised = alike(sorted(tracebacks.items())).items()
    return [f"{name_ranks(who)} had raised:\n{cut(text, 4000)}" for text, who in raised]


def _has_lost_a_peer(end: End) -> bool:
    return bool(end.failure and end.failure.source == "lost peer")


def _result_of(end: End, *, is_late: bool) -> RankResult:
    if end.failure:
        crashed = None if end.exited == _FOR_AN_EXCEPTION else end.exited
        return RankResult(end.rank, Report("call", "failed", (end.failure,)), crashed, end.stack)
    if end.exited is None:
        # A launcher would end this rank too, so nothing that it would have done is missed.
        return RankResult(end.rank, stack=end.stack, stopped="busy" if is_late else "waiting")
    if end.has_failed:
        return RankResult(end.rank, exited=end.exited, stack=end.stack)
    return RankResult(end.rank, Report("call"))
