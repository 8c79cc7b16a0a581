"""The verdict on one phase: a pure function of what the ranks did."""

from dataclasses import dataclass
from typing import Literal

from ..diagnosis.records import Finding
from ..known_failure import Kind
from .records import Failure, PhaseResult, RankResult


@dataclass(frozen=True)
class Raised:
    """The same exception, from the same line, in one rank or several."""

    failures: tuple[tuple[int, Failure], ...]

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted({rank for rank, _ in self.failures}))


@dataclass(frozen=True)
class Ended:
    """Ranks whose processes ended in the same way."""

    results: tuple[RankResult, ...]


@dataclass(frozen=True)
class SomeSkipped:
    results: tuple[RankResult, ...]


@dataclass(frozen=True)
class Silent:
    """Ranks that were still busy at the deadline, or gave no report for no known reason."""

    results: tuple[RankResult, ...]


Cause = Raised | Ended | SomeSkipped | Silent | Finding


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["passed", "skipped", "failed"]
    causes: tuple[Cause, ...] = ()
    """The first cause first."""
    consequences: tuple[RankResult, ...] = ()
    skip: tuple[str, int, str] | None = None
    xpass: tuple[str, bool] | None = None
    is_cut_short: bool = False
    """A rank was stopped while it still ran, so what it would have done is not known."""

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return tuple(dict.fromkeys(kind for cause in self.causes for kind in kinds_of(cause)))


def kinds_of(cause: Cause) -> tuple[Kind, ...]:
    if isinstance(cause, Raised):
        return tuple(failure.kind for _, failure in cause.failures)
    if isinstance(cause, Finding):
        return (cause.kind,)
    if isinstance(cause, Ended):
        return ("crash",)
    return ("hang",) if isinstance(cause, Silent) else ("error",)


def merge(phase: PhaseResult) -> Verdict:
    heard = {result.rank for result in phase.ranks} | phase.absent
    results = [*phase.ranks, *(RankResult(rank) for rank in range(phase.size) if rank not in heard)]
    outcomes = set(map(_outcome, results))
    if phase.finding is None and outcomes == {"passed"}:
        unmet = [result.report.xpass for result in results if result.report]
        return Verdict("passed", xpass=max(filter(None, unmet), key=lambda x: x[1], default=None))
    if phase.finding is None and outcomes == {"skipped"}:
        first = min(results, key=lambda result: result.rank).report
        return Verdict("skipped", skip=first.skip if first else None)

    causes = _group([(result, own_failures(result)) for result in results])
    if skipped := tuple(result for result in results if _outcome(result) == "skipped"):
        causes.append(SomeSkipped(skipped))
    if phase.finding:
        # A mismatch explains the wrong values and aborts that follow it, but not an exception
        # that sent a rank into its clean-up.
        first_of_all = [cause for cause in causes if _is_unwinding(cause)]
        causes = [cause for cause in causes if cause not in first_of_all]
        causes.insert(len(causes) if phase.finding.kind == "hang" else 0, phase.finding)
        causes = first_of_all + causes
    busy = [result for result in results if _outcome(result) == "busy"]
    running = [result for result in busy if result.stopped != "waiting"]
    if running and phase.expired is not None:
        return _failed([*causes, Silent(tuple(running))], results)
    if not causes and phase.follows_failure and all(result.stopped for result in running):
        return Verdict("passed")
    causes = causes or _group([(result, _failures(result)) for result in results])
    if phase.finding and phase.finding.kind == "hang":
        # The deadlock's own report says what each rank was doing.
        return _failed(causes, [result for result in results if result not in busy])
    if not causes:
        return Verdict("failed", (Silent(tuple(busy)),))
    return _failed(causes, results, is_cut_short=bool(running))


def own_failures(result: RankResult) -> tuple[Failure, ...]:
    """Those that another rank's failure cannot have caused."""
    excused = ("lost peer", "communication") if result.after_hang_up else ("lost peer",)
    return tuple(failure for failure in _failures(result) if failure.source not in excused)


def _failures(result: RankResult) -> tuple[Failure, ...]:
    report = result.report
    if report and report.outcome == "failed" and not report.failures:
        return (Failure("error", "reported a failure, with no exception"),)
    return report.failures if report else ()


def _outcome(result: RankResult) -> str:
    if result.exited:
        return "ended"
    if result.stopped or result.report is None or result.report.outcome == "stopped":
        return "busy"
    return "failed" if result.report.failures else result.report.outcome


def _is_unwinding(cause: Cause) -> bool:
    return isinstance(cause, Raised) and any(failure.is_unwinding for _, failure in cause.failures)


def _failed(causes: list[Cause], results: list[RankResult], is_cut_short: bool = False) -> Verdict:
    blamed = {rank for cause in causes for rank in _ranks_of(cause)}
    rest = (r for r in results if r.rank not in blamed and _outcome(r) != "passed")
    consequences = tuple(sorted(rest, key=lambda result: result.rank))
    return Verdict("failed", tuple(causes), consequences, is_cut_short=is_cut_short)


def _ranks_of(cause: Cause) -> tuple[int, ...]:
    if isinstance(cause, Raised):
        return cause.ranks
    return () if isinstance(cause, Finding) else tuple(result.rank for result in cause.results)


def _group(results: list[tuple[RankResult, tuple[Failure, ...]]]) -> list[Cause]:
    raised: dict[object, list[tuple[int, Failure]]] = {}
    ended: dict[object, list[RankResult]] = {}
    order: dict[object, None] = {}
    for result, failures in results:
        for failure in failures:
            exception = "" if failure.kind == "wrong" else failure.message.partition(":")[0]
            key = (failure.kind, exception, failure.path, failure.lineno, failure.subtest)
            raised.setdefault(key, []).append((result.rank, failure))
            order[key] = None
        if result.exited:
            ended.setdefault(result.exited, []).append(result)
            order[result.exited] = None
    return [
        Raised(tuple(sorted(raised[key], key=lambda pair: pair[0])))
        if key in raised
        else Ended(tuple(sorted(ended[key], key=lambda result: result.rank)))
        for key in order
    ]
