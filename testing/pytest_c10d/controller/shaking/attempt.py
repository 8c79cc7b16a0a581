"""The record that one run of a shaken test shares with the launches that it makes."""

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
"""The stash key for the reason why an item's ranks cannot be shaken."""


@dataclass
class Attempt:
    """One run of a test under one variation, and what came of that run."""

    variation: Variation
    is_a_rerun: bool = False
    seconds: float = math.inf
    """An upper limit on the timeout, for a run that is to have less time than the test's own."""
    is_wanted: bool = False
    """Whether one of the test's launches has asked to be shaken."""
    notes: Notes = field(default_factory=Notes)
    has_diverged: bool = False
    failure: str | None = None
    report: pytest.TestReport | None = None
    """The report of the run's first failing phase."""
    sandbox: Sandbox | None = None
    """The sandbox that tracks the files which the run's calls of `run_ranks` have written."""
    earlier_runs: tuple[float, float] = (0, 0)
    """The times between which the test's earlier runs have launched and run their ranks."""
    launched_at: float = math.inf
    obstacle: str = ""
    """The reason why this run proves nothing about the test, if there is one."""

    @property
    def places(self) -> list[str]:
        """Returns the places at which the late rank was held."""
        return list(self.notes.places)

    def vary(self, plan: Plan, job: Job, folder: Path) -> tuple[Plan, Job]:
        """Returns a launch's plan and job, changed as the variation says.

        The ranks will leave their notes in `folder`.
        """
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
        """Returns the value of the variable that names the sandbox, which is made on first use."""
        if self.sandbox is None:
            self.sandbox = Sandbox.make(workspace.new_path("sandbox"))
            self.launched_at = Real.time()
        return self.sandbox.variable(*self.earlier_runs)

    def take_notes(self, job: Job, verdict: Verdict) -> None:
        """Reads what the ranks have noted. Call it after each phase."""
        assert job.shake is not None
        self.notes.read(Path(job.shake.folder), job.size)
        self.has_diverged |= shaken.shows_divergence(verdict, self.notes.raised)


ATTEMPT = pytest.StashKey[Attempt]()
"""The stash key for an item's present `Attempt`, for as long as the shaking loop runs the item."""


def attempt_for(item: pytest.Item, case: Case, *, is_under_torchrun: bool) -> Attempt | None:
    """Returns the `Attempt` that a test's launch belongs to, or None if it is not to be shaken."""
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
