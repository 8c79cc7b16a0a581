"""Separates what went wrong in a phase, the causes, from what only followed from them."""

from typing import Any, NamedTuple

from ..backends.known_failure import Kind
from ..diagnosis.findings import Deadlock, Finding
from ..protocol.reports import Exited, Failure
from ..protocol.text import alike, name_ranks
from .results import PhaseResult, Problem, RankResult


class Raised(NamedTuple):
    """The same exception, raised from the same line in one rank or several."""

    failures: tuple[tuple[int, Failure], ...]

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted({rank for rank, _ in self.failures}))


class Ended(NamedTuple):
    """Ranks whose processes ended in the same way."""

    results: tuple[RankResult, ...]


class SomeSkipped(NamedTuple):
    """Ranks that skipped, while others did not."""

    results: tuple[RankResult, ...]


class Silent(NamedTuple):
    """Ranks that were still busy at the deadline, or gave no report for no known reason."""

    results: tuple[RankResult, ...]


Cause = Raised | Ended | SomeSkipped | Silent | Finding | Problem
_NOBODY_LEFT = Problem(
    "crash", "every rank died or froze on purpose, so none is left to decide the test."
)
_KINDS: dict[type, Kind] = {Ended: "crash", Silent: "hang", Deadlock: "hang", SomeSkipped: "error"}


def kinds_of(cause: Cause) -> tuple[Kind, ...]:
    """Returns the kinds of failure in a cause: "wrong", "error", "hang" or "crash"."""
    if isinstance(cause, Raised):
        return tuple(failure.kind for _, failure in cause.failures)
    if isinstance(cause, Problem):
        return (cause.kind,)
    return (_KINDS.get(type(cause), "wrong"),)


def disagreement(result: PhaseResult) -> Problem | None:
    """Returns a problem if the ranks differ in a parameter, or in a value for expecttest."""
    own = [dict(report.own_parameters) for report in result.reports if report.outcome == "passed"]
    for name in sorted({name for digests in own for name in digests}):
        if len({digests.get(name) for digests in own}) > 1:
            return Problem(
                "error",
                f"the parameter {name!r} differs between the ranks, and cannot be pickled.",
                "Each process collects the tests for itself. Draw the value from a fixed seed, or "
                "make it inside the test from a parameter that is plain data.",
            )
    places: dict[str, list[tuple[int, str]]] = {}
    for known in result.ranks:
        if not known.report:
            continue
        for met in known.report.inline_values:
            places.setdefault(f"{met.path}:{met.lineno}", []).append((known.rank, met.actual))
    for place, seen in places.items():
        if len(values := alike(seen)) > 1:
            lines = (f"  {name_ranks(ranks)}: {actual!r}" for actual, ranks in values.items())
            headline = f"cannot accept {place}, because the values there differ"
            return Problem("wrong", headline, "\n".join(sorted(lines)))
    return None


def blame(phase: PhaseResult) -> tuple[list[Cause], list[RankResult]]:
    """Returns the causes of a phase's failure, and the ranks that only suffered from them.

    The cause that best explains the others comes first. Both lists are empty if nothing went wrong.
    """
    heard = {result.rank for result in phase.ranks} | phase.absent
    results = [*phase.ranks, *(RankResult(rank) for rank in range(phase.size) if rank not in heard)]
    is_deserted = sum(how in ("died", "froze") for how in phase.departed.values()) == phase.size
    if phase.finding is None and set(map(outcome_of, results)) in ({"passed"}, {"skipped"}, set()):
        if is_deserted and not phase.follows_failure:
            return [_NOBODY_LEFT], []
        return [], []
    causes = _group([(result, _own_failures(result)) for result in results])
    if skipped := tuple(result for result in results if outcome_of(result) == "skipped"):
        causes.append(SomeSkipped(skipped))
    is_deadlock = isinstance(phase.finding, Deadlock)
    if phase.finding:
        # A mismatch explains the wrong values and aborts that follow it, but not an exception
        # that sent a rank into its clean-up.
        causes.insert(len(causes) if is_deadlock else 0, phase.finding)
        causes.sort(key=lambda cause: not _is_unwinding(cause))
    busy = [result for result in results if outcome_of(result) == "busy"]
    running = [result for result in busy if result.stopped != "waiting"]
    if running and phase.expired is not None:
        causes.append(Silent(tuple(running)))
    if not causes and phase.follows_failure and all(result.stopped for result in running):
        return [], []
    causes = causes or _group([(r, _failures(r)) for r in results]) or [Silent(tuple(busy))]
    # A deadlock's own report says what each rank was doing.
    told = {rank for cause in causes for rank in _ranks_of(cause)}
    told |= {result.rank for result in busy if is_deadlock}
    rest = (r for r in results if r.rank not in told and outcome_of(r) != "passed")
    return causes, sorted(rest, key=lambda result: result.rank)


def _own_failures(result: RankResult) -> tuple[Failure, ...]:
    """Returns those of a rank's failures that another rank's failure cannot have caused."""
    excused = ("lost peer", "communication") if result.after_hang_up else ("lost peer",)
    return tuple(failure for failure in _failures(result) if failure.source not in excused)


def _failures(result: RankResult) -> tuple[Failure, ...]:
    report = result.report
    if report and report.outcome == "failed" and not report.failures:
        return (Failure("error", "reported a failure, with no exception"),)
    return report.failures if report else ()


def outcome_of(result: RankResult) -> str:
    """Returns how a rank ended the phase: "passed", "skipped", "failed", "ended" or "busy"."""
    if result.exited:
        return "ended"
    if result.stopped or result.report is None or result.report.outcome == "stopped":
        return "busy"
    return "failed" if result.report.failures else result.report.outcome


def _is_unwinding(cause: Cause) -> bool:
    return isinstance(cause, Raised) and any(failure.is_unwinding for _, failure in cause.failures)


def _ranks_of(cause: Cause) -> tuple[int, ...]:
    if isinstance(cause, Raised):
        return cause.ranks
    return tuple(result.rank for result in getattr(cause, "results", ()))


def _group(results: list[tuple[RankResult, tuple[Failure, ...]]]) -> list[Cause]:
    """Returns one cause for each set of ranks that went wrong in the same way."""
    kinds: dict[object, list[Any]] = {}
    for result, failures in results:
        for failure in failures:
            exception = "" if failure.kind == "wrong" else failure.exception
            key = (failure.kind, exception, failure.path, failure.lineno, failure.subtest)
            kinds.setdefault(key, []).append((result.rank, failure))
        if result.exited:
            kinds.setdefault(result.exited, []).append(result)
    return [
        (Ended if isinstance(key, Exited) else Raised)(tuple(sorted(some, key=lambda one: one[0])))
        for key, some in kinds.items()
    ]
