"""The verdict on one phase: a pure function of what the ranks did."""

import re
from dataclasses import dataclass
from typing import Literal

from ..diagnosis.records import Finding
from ..known_failure import Kind
from .records import Failure, PhaseResult, RankResult

_LOST_PEER = re.compile(
    r"^(?!AssertionError|Failed|assert ).*(Connection (closed|reset) by (peer|remote peer)"
    r"|Broken pipe|Connection was likely closed|remote process exited|Socket closed"
    r"|Socket unexpectedly closed|connectFullMesh failed)",
    re.DOTALL,
)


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
    """Ranks that gave no report, though nothing else went wrong."""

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
    heard = {result.rank for result in phase.ranks}
    results = [*phase.ranks, *(RankResult(rank) for rank in range(phase.size) if rank not in heard)]
    outcomes = {"late" if result.late else _outcome(result) for result in results}
    if phase.finding is None and outcomes == {"passed"}:
        unmet = [result.report.xpass for result in results if result.report]
        return Verdict("passed", xpass=max(filter(None, unmet), key=lambda x: x[1], default=None))
    if phase.finding is None and outcomes == {"skipped"}:
        first = min(results, key=lambda result: result.rank).report
        return Verdict("skipped", skip=first.skip if first else None)

    troubled = [result for result in results if _outcome(result) in ("failed", "ended")]
    primary = [result for result in troubled if not result.late and not lost_peer(result)]
    skipped = tuple(r for r in results if _outcome(r) == "skipped" and not r.late)
    if not (primary or skipped or phase.finding):
        primary = [result for result in troubled if not result.late]
    causes: list[Cause] = [*_group(primary), *([SomeSkipped(skipped)] if skipped else [])]
    if phase.finding and phase.finding.kind != "hang":
        # A mismatch explains the wrong values and aborts that follow it.
        causes.insert(0, phase.finding)
    elif phase.finding and not causes:
        # What the ranks said as they were stopped adds nothing to a deadlock's own report.
        return Verdict("failed", (phase.finding,))
    unfinished = [r for r in results if _outcome(r) == "busy" or (r.late and r not in troubled)]
    if not causes:
        late = tuple(result for result in troubled if result not in primary)
        return Verdict("failed", (Silent((*unfinished, *late)),))
    consequences = [result for result in troubled if result not in primary]
    consequences += [result for result in unfinished if _outcome(result) == "busy"]
    return Verdict("failed", tuple(causes), tuple(sorted(consequences, key=lambda r: r.rank)))


def _outcome(result: RankResult) -> str:
    if result.exited:
        return "ended"
    if result.report is None:
        return "busy"
    return "failed" if result.report.failures else result.report.outcome


def lost_peer(result: RankResult) -> bool:
    if result.exited or not result.report or not result.report.failures:
        return False
    return all(_LOST_PEER.match(failure.message) for failure in result.report.failures)


def _group(results: list[RankResult]) -> list[Cause]:
    raised: dict[object, list[tuple[int, Failure]]] = {}
    ended: dict[object, list[RankResult]] = {}
    order: dict[object, None] = {}
    for result in results:
        failures = result.report.failures if result.report else ()
        if not failures and not result.exited:
            failures = (Failure("error", "reported a failure, with no exception"),)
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
