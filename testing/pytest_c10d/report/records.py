"""The records that a report is made from. docs/reports.md describes each field as JSON has it."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from ..backends.known_failure import Kind

Outcome = Literal["passed", "failed", "known_failure", "unsupported", "skipped"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
PASSING = ("passed", "fixed")


@dataclass(frozen=True)
class Result:
    """The result of one test, with its phases folded into one outcome."""

    id: str
    outcome: Outcome
    kind: Kind | Literal["fixed"] | None = None
    message: str | None = None
    detail: str | None = None
    reason: str | None = None
    seconds: float = 0.0
    area: str = ""
    backend: str | None = None
    world_size: int | None = None
    operation: str | None = None
    dtype: str | None = None
    reduce_op: str | None = None
    pretend_gpus: bool | None = None

    @property
    def name(self) -> str:
        """Returns the test's id without the file."""
        return self.id.partition("::")[2] or self.id

    @property
    def state(self) -> str:
        """Returns the kind of failure for a failed test, and the outcome for any other."""
        if self.outcome == "failed":
            return self.kind or "error"
        return self.outcome


@dataclass(frozen=True)
class Shard:
    """One part of a suite that was split between runs."""

    number: int
    count: int
    suite: str
    """A digest of the ids that were split, which is equal for shards that belong together."""


@dataclass(frozen=True)
class Change:
    """A test whose state is not what it was in the baseline."""

    id: str
    was: str | None
    now: str


@dataclass(frozen=True)
class Comparison:
    """The differences between a run and an earlier run, its baseline."""

    file: str
    newly_failing: tuple[Change, ...]
    fixed: tuple[Change, ...]
    newly_skipped: tuple[Change, ...]
    not_run: int
    """How many of the baseline's tests this run lacks."""
    regressed: bool
    excused: tuple[str, ...] = ()
    """The ids of the tests that fail as they did in the baseline."""

    @functools.cached_property
    def regressions(self) -> dict[str, Change]:
        """Returns the changes that fail the run, by their tests' ids.

        These are the new failures, and the skips of tests that used to pass.
        """
        lost = (change for change in self.newly_skipped if change.was in PASSING)
        return {change.id: change for change in (*self.newly_failing, *lost)}


@dataclass(frozen=True)
class Run:
    """The results of a whole run, and the facts about how it was run."""

    backends: tuple[str, ...]
    tests: tuple[Result, ...]
    selected: int
    complete: bool
    stopped_by: str | None = None
    command: tuple[str, ...] = ()
    started: str = ""
    seconds: float = 0.0
    environment: Mapping[str, object] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    shards: tuple[Shard, ...] = ()
    baseline: Comparison | None = None
    failed_by: str | None = None
    """What has failed the run apart from its tests, such as a session's hook."""
    selection: tuple[str, ...] = ()
    """The options that have left tests out, apart from a shard."""

    def is_excused(self, test: Result) -> bool:
        """Tells whether a test failed in the same way as in the baseline."""
        return test.outcome == "failed" and bool(self.baseline and test.id in self.baseline.excused)

    @property
    def failures(self) -> list[Result]:
        """Returns the failed tests, worst first.

        Wrong results lead, because nothing but a test would reveal them.
        """
        failed = (test for test in self.tests if test.outcome == "failed")
        return sorted(failed, key=lambda test: BY_SEVERITY.index(test.state))

    @property
    def verdict(self) -> str:
        """Returns "passed", "failed", "incomplete" or "empty", without regard to a baseline."""
        counts = count(self.tests)
        if counts["failed"] or self.failed_by:
            return "failed"
        if not self.complete:
            return "incomplete"
        return "passed" if counts["passed"] or counts["known_failure"] else "empty"

    @property
    def is_accepted(self) -> bool:
        """Tells whether the run counts as a success.

        A baseline excuses the failures that it shares with the run.
        """
        if self.baseline is None:
            return self.verdict == "passed"
        is_sound = self.complete and self.verdict != "empty" and not self.failed_by
        return is_sound and not self.baseline.regressed


BY_SEVERITY = (
    "wrong",
    "crash",
    "hang",
    "error",
    "fixed",
    "known_failure",
    "passed",
    "unsupported",
    "skipped",
)
"""Every state that a result can have, the worst first."""


def count(tests: Iterable[Result]) -> dict[Outcome, int]:
    """Returns the number of tests with each outcome."""
    counted = Counter(test.outcome for test in tests)
    return {outcome: counted[outcome] for outcome in OUTCOMES}
