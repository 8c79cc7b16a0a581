"""The records of what happened in one phase of a test, from which its verdict is made."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from ..backends.known_failure import Kind
from ..diagnosis.findings import Finding, History
from ..protocol.orders import Exits, Phase
from ..protocol.reports import Departure, Exited, Report
from ..protocol.trace import Status


class RankResult(NamedTuple):
    """What one rank did in one phase. If there is no report and no exit, the rank was busy."""

    rank: int
    report: Report | None = None
    exited: Exited | None = None
    stack: str = ""
    stopped: Literal["", "busy", "waiting"] = ""
    """What the rank was doing when the controller gave up on it, or "" if the controller did not.

    "waiting" means that it only waited for a rank that had failed.
    """
    after_hang_up: bool = False
    """Whether connections had been broken on purpose, which explains any communication error."""

    @property
    def has_failed(self) -> bool:
        return bool(self.exited or (self.report and self.report.outcome == "failed"))


class Problem(NamedTuple):
    """A fault of the ranks as a whole, which does not come from their traces."""

    kind: Kind
    headline: str
    detail: str = ""


class Evidence(NamedTuple):
    """What the ranks were doing when a phase went wrong, before any of them was stopped."""

    statuses: Sequence[Status]
    history: History
    stderr: str
    why_unproven: str


class PhaseResult(NamedTuple):
    """What all ranks did in one phase."""

    phase: Phase
    size: int
    ranks: tuple[RankResult, ...] = ()
    """The ranks' results, in the order in which they became known."""
    expired: float | None = None
    """The time limit that has passed, in seconds, or None if no limit has."""
    finding: Finding | Problem | None = None
    absent: frozenset[int] = frozenset()
    """The ranks from which nothing more will be heard."""
    follows_failure: bool = False
    """Whether an earlier phase has failed, which explains lost peers and waits in this phase."""
    departed: Mapping[int, Departure] = {}
    """For each rank that has left the test without failing it, how the rank left."""
    evidence: Evidence | None = None

    @property
    def reports(self) -> list[Report]:
        """The reports that have arrived, in rank order."""
        ordered = sorted(self.ranks, key=lambda known: known.rank)
        return [known.report for known in ordered if known.report]

    @property
    def stopped(self) -> frozenset[int]:
        return frozenset(known.rank for known in self.ranks if known.stopped)

    @property
    def is_clean(self) -> bool:
        """Tells whether nothing was found, and every rank that stayed has passed by itself."""
        gone = set(self.departed).difference(known.rank for known in self.ranks)
        passed = [r for r in self.ranks if r.report and r.report.outcome == "passed"]
        count = sum(not (known.exited or known.stopped) for known in passed)
        return not self.finding and count + len(gone) == self.size

    def of(self, rank: int) -> RankResult:
        """Returns a rank's result, which is blank if nothing has been heard from the rank."""
        return next((known for known in self.ranks if known.rank == rank), RankResult(rank))

    def with_ranks(self, *changed: RankResult) -> "PhaseResult":
        """Returns a copy with these ranks' results added, or put in place of their earlier ones."""
        by_rank = {known.rank: known for known in (*self.ranks, *changed)}
        return self._replace(ranks=tuple(by_rank.values()))

    def without(self, rank: int, how: Departure | None = None) -> "PhaseResult":
        """Returns a copy in which the rank is absent, and has also departed if `how` is given."""
        departed = {**self.departed, rank: how} if how else self.departed
        return self._replace(absent=self.absent | {rank}, departed=departed)


def add(result: PhaseResult, new: RankResult, exits: Exits) -> PhaseResult:
    """Returns the result with one more report or exit. A rank that has reported may still exit."""
    rank = new.rank
    report = new.report
    exited = new.exited
    known = result.of(rank)
    if report and report.departure:
        result = result.without(rank, report.departure)
        return result.with_ranks(new) if report.failures and not known.report else result
    if report:
        assert report.phase == result.phase, f"{report.phase} was reported in {result.phase}"
        is_last = result.phase == "leave" and not report.will_exit
        return (result.without(rank) if is_last else result).with_ranks(new)
    is_zero = exited == Exited(0)
    how: Departure | None = None
    if exits == "left to the test" and result.phase == "call":
        how = "exited" if is_zero else "failed"
        report = replace(known.report or Report(result.phase, departure=how), will_exit=False)
        new = known._replace(report=report)
    elif known.report:
        exited = None if known.report.will_exit and is_zero else exited
        report = replace(known.report, will_exit=False)
        new = known._replace(report=report, exited=exited, stack=new.stack)
    return result.without(rank, how).with_ranks(new)
