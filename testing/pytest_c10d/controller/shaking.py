"""What one run of a test shares with its launches, while the test is being shaken."""

import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from ..diagnosis.findings import Deadlock, Mismatch, Unmatched
from ..marks.marker import Case
from ..marks.options import SETTINGS
from ..protocol.variation import Shake, Variation
from ..shake.board import Board
from ..shake.notes import Notes
from ..verdict.decision import Verdict
from .jobs import Jobs

WHY_NOT = pytest.StashKey[str]()
"""On an item whose ranks cannot be shaken."""


@dataclass
class Attempt:
    """One run of the test."""

    variation: Variation
    is_a_rerun: bool = False
    seconds: float = math.inf
    """A deadline, if it is to be shorter than the test's own."""
    notes: Notes = field(default_factory=Notes)
    has_diverged: bool = False
    """The ranks' calls have stopped matching, and no rank's own error is why."""

    def apply(self, jobs: Jobs) -> None:
        """Before the ranks are chosen."""
        if self.variation.kind == "seed":
            seed = zlib.crc32(f"{jobs.common.seed} {self.variation.name}".encode())
            jobs.common = jobs.common._replace(seed=seed)
            jobs.seats = [seat._replace(shift=self.variation.number) for seat in jobs.seats]

    def order(self, folder: Path, size: int, seconds: float) -> Shake:
        folder.mkdir()
        Board.create(folder, size)
        return Shake(self.variation, str(folder), seconds)

    def take_notes(self, shake: Shake, size: int, verdict: Verdict) -> None:
        """After each phase."""
        self.notes.read(Path(shake.folder), size)
        self.has_diverged |= _shows_divergence(verdict, self.notes.raised)


ATTEMPT = pytest.StashKey[Attempt]()


def attempt_for(item: pytest.Item, case: Case, *, is_under_torchrun: bool) -> Attempt | None:
    """For a launch of the test's own. None if it is not to be shaken."""
    settings = item.config.stash[SETTINGS]
    if not (settings.variation or (settings.shake if case.shake is None else case.shake)):
        return None
    if is_under_torchrun:
        item.stash[WHY_NOT] = "under torchrun, its ranks cannot see each other's state"
        return None
    return item.stash.setdefault(ATTEMPT, Attempt(settings.variation or Variation()))


def _shows_divergence(verdict: Verdict, raised: set[int]) -> bool:
    result = verdict.result
    if isinstance(result.finding, Mismatch):
        return True
    failures = (failure for report in result.reports for failure in report.failures)
    # Of an adopted process only the exit is known. torch ends the others after the first.
    exits = [rank for rank, how in result.departed.items() if how == "failed"][:1]
    exits += [known.rank for known in result.ranks if known.exited]
    if any(one.source == "test" for one in failures) or not raised.issuperset(exits):
        return False
    is_lost = bool(exits) or any(report.failures for report in result.reports)
    return is_lost or isinstance(result.finding, Deadlock | Unmatched)
