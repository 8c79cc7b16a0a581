"""What one run of a test shares with its launches, while the test is being shaken."""

import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from ...launch.workspace import Workspace
from ...marks.marker import Case
from ...marks.options import SETTINGS
from ...protocol.orders import Job
from ...protocol.variation import Shake, Variation
from ...shake.board import Board
from ...shake.notes import Notes
from ...tracing.files.sandbox import Sandbox
from ...unpatched import Real
from ...verdict import shaken
from ...verdict.decision import Verdict
from ...verdict.events import Plan

_LEAST_FOR_HOLDS = 10.0

WHY_NOT = pytest.StashKey[str]()
"""On an item whose ranks cannot be shaken."""


@dataclass
class Attempt:
    """One run of the test."""

    variation: Variation
    is_a_rerun: bool = False
    seconds: float = math.inf
    """A deadline, if it is to be shorter than the test's own."""
    is_wanted: bool = False
    """One of the test's launches has asked to be shaken."""
    notes: Notes = field(default_factory=Notes)
    has_diverged: bool = False
    failure: str | None = None
    report: pytest.TestReport | None = None
    """Of its first failing phase."""
    sandbox: Sandbox | None = None
    """Has what its calls of `run_ranks` have written."""
    earlier_runs: tuple[float, float] = (0, 0)
    """From when until when they have run."""
    launched_at: float = math.inf
    obstacle: str = ""
    """Why it says nothing of the test."""

    @property
    def places(self) -> list[str]:
        return list(self.notes.places)

    def vary(self, plan: Plan, job: Job, folder: Path) -> tuple[Plan, Job]:
        """Changes one launch as the variation says. The ranks leave their notes in `folder`."""
        variation = self.variation
        folder.mkdir()
        Board.create(folder, plan.size)
        for_holds = max(plan.timeout, _LEAST_FOR_HOLDS) * variation.holds
        timeout = min(plan.timeout + for_holds, self.seconds)
        if self.is_a_rerun or variation.kind != "plain":
            plan = plan._replace(isolation="process")
        if variation.kind == "seed":
            job = job._replace(seed=zlib.crc32(f"{job.seed} {variation.name}".encode()))
        shake = Shake(variation, str(folder), for_holds)
        job = job._replace(trace=True, timeout=timeout, shake=shake)
        return plan._replace(is_traced=True, timeout=timeout), job

    def sandbox_in(self, workspace: Workspace) -> str:
        """Gives the variable that tells a launch of the sandbox."""
        if self.sandbox is None:
            self.sandbox = Sandbox.make(workspace.new_path("sandbox"))
            self.launched_at = Real.time()
        return self.sandbox.variable(*self.earlier_runs)

    def take_notes(self, job: Job, verdict: Verdict) -> None:
        """Reads what the ranks have noted, after each phase."""
        assert job.shake is not None
        self.notes.read(Path(job.shake.folder), job.size)
        self.has_diverged |= shaken.shows_divergence(verdict, self.notes.raised)


ATTEMPT = pytest.StashKey[Attempt]()
"""On an item, for as long as the loop runs it."""


def attempt_for(item: pytest.Item, case: Case, *, is_under_torchrun: bool) -> Attempt | None:
    """Gives the run that a launch of the test's own belongs to, if it is to be shaken."""
    settings = item.config.stash[SETTINGS]
    if not (settings.variation or (settings.shake if case.shake is None else case.shake)):
        return None
    if is_under_torchrun:
        item.stash[WHY_NOT] = "under torchrun, its ranks cannot see each other's state"
    elif attempt := item.stash.get(ATTEMPT, None):
        attempt.is_wanted = True
        return attempt
    else:
        item.stash[WHY_NOT] = "another plugin runs it; give --c10d-shake"
    return None
