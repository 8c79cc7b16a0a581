"""Runs a test that has passed again under each variation, before pytest has heard of the pass."""

from collections.abc import Generator
from typing import Any

import pytest

from ..._compat import pytest_api
from ...marks import marker
from ...marks.options import SETTINGS
from ...protocol.remarks import Remarks, remark, remarks_of
from ...protocol.variation import Variation
from ...shake import plan
from ...unpatched import Real
from ...verdict import shaken
from ...verdict.decision import refusal
from ..processes.launches import Launches
from ..telling import reporting, rerun
from .attempt import ATTEMPT, WHY_NOT, Attempt

_LEAST_SECONDS = 15
_DEBUGGING = "the debugger would open in each run; use --c10d-variation"


class ShakingLoop:
    """The plugin that runs a passing test again under each variation.

    A test stays one line in pytest's report, since only its first run is logged.
    """

    def __init__(self, launches: Launches) -> None:
        self._launches = launches

    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        """Runs a test that may be shaken, and leaves any other test to pytest."""
        settings = item.config.stash[SETTINGS]
        if item.config.getoption("setupshow", False) or not (
            marker.uses_ranks(item) or settings.adopt
        ):
            return None
        is_marked = any(mark.kwargs.get("shake") for mark in item.iter_markers("ranks"))
        if not (is_marked or settings.shake or settings.variation):
            # A call of `run_ranks` may still ask to be shaken, as the test runs.
            if marker.RUN_RANKS not in getattr(item, "fixturenames", ()):
                return None
            if pytest_api.run_by_another_plugin(item, nextitem, self):
                return True
        item.stash[ATTEMPT] = first = Attempt(settings.variation or Variation())
        pytest_api.run_amended(item, nextitem, lambda report: self._go_on(item, report, first))
        del item.stash[ATTEMPT]
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Tells the summary of a test that should have been shaken, and cannot be."""
        report = yield
        is_due = item.config.stash[SETTINGS].shake or marker.uses_ranks(item)
        if is_due and WHY_NOT in item.stash and _is_a_pass(report):
            remark(report, shaken=(0, item.stash[WHY_NOT]))
        return report

    def _go_on(self, item: pytest.Item, report: pytest.TestReport, first: Attempt) -> None:
        """Amends each report of the first run before it is logged, and shakes a passing call."""
        if not first.is_wanted:
            return
        if first.variation.kind != "plain":
            if report.failed:
                _fail(item, report, first.variation, first, report)
            elif report.when == "call":
                remark(report, shaken=_check_it_applied(first))
        elif _is_a_pass(report) and WHY_NOT not in item.stash:
            if any(item.config.getoption(name, False) for name in ("usepdb", "trace")):
                remark(report, shaken=(0, _DEBUGGING))
            else:
                self._shake(item, report, first)

    def _shake(self, item: pytest.Item, report: pytest.TestReport, first: Attempt) -> None:
        """Tears the first run down, tries the variations, and writes the result into `report`."""
        # pytest-timeout's timer must not span the reruns, which each have a deadline of their own.
        getattr(item.config.hook, "pytest_timeout_cancel_timer", lambda item: None)(item=item)
        ending = pytest_api.run_phase(item, "teardown", nextitem=item.parent)
        failures: dict[Variation, Attempt] = {}

        def run(variation: Variation) -> Attempt:
            attempt = self._run_again(item, variation, first, report.duration)
            if attempt.report:
                failures[variation] = attempt
            return attempt

        if ending.failed:
            verdict = refusal(_message(ending), [ending.longreprtext])
            reporting.apply(verdict, item, report)
        else:
            aside = first.sandbox.set_aside() if first.sandbox else None
            found = shaken.Shaken(0)
            try:
                found = shaken.search(plan.variations(first.notes), run)
            finally:
                # With the first run's files, the command that repeats a failure might pass.
                if aside and not found.fails_under:
                    aside.undo()
            remark(report, shaken=(found.variations, found.why_not))
            if variation := found.fails_under:
                failed = failures.get(variation) or failures[variation._replace(where=())]
                _fail(item, report, variation, failed, failed.report)
        _carry_over(remarks_of(ending), report)
        pytest_api.reopen(item)

    def _run_again(
        self, item: pytest.Item, variation: Variation, first: Attempt, seconds: float
    ) -> Attempt:
        """Runs the test once more, unlogged. `seconds` is how long its first call took."""
        item.stash[ATTEMPT] = attempt = Attempt(variation, is_a_rerun=True)
        attempt.earlier_runs = (first.launched_at, Real.time())
        if variation.kind == "clock":
            # A test that sleeps for a time which it has measured would use up its whole deadline.
            attempt.seconds = _LEAST_SECONDS + seconds
        self._launches.begin_test()
        try:
            with pytest_api.leaving_no_trace(item):
                reports = pytest_api.run_unlogged(item)
        finally:
            if attempt.sandbox:
                attempt.obstacle = attempt.sandbox.refusal()
                attempt.sandbox.undo()
        if failed := next((one for one in reports if one.failed), None):
            failed.sections = reports[-1].sections
            attempt.report = failed
            attempt.failure = _message(failed)
        return attempt


def _carry_over(unlogged: Remarks, report: pytest.TestReport) -> None:
    """Copies into `report` what the summary needs of a report that pytest will never log."""
    own = remarks_of(report)
    remark(report, reach=own.get("reach", []) + unlogged.get("reach", []))
    remark(report, notes=own.get("notes", []) + unlogged.get("notes", []))


def _is_a_pass(report: pytest.TestReport) -> bool:
    return report.when == "call" and report.passed and not hasattr(report, "wasxfail")


def _fail(
    item: pytest.Item, report: pytest.TestReport, variation: Variation, run: Attempt, failed: Any
) -> None:
    """Turns `report` into the failure that `failed` has, under a headline naming the variation."""
    told = failed.longreprtext.partition(reporting.REPRODUCE)[0].strip()
    command = reporting.REPRODUCE + rerun.rerun_command(item, variation.name)
    headline = plan.describe(variation, run.notes)
    kind = remarks_of(failed).get("kind", "wrong")
    reporting.apply(
        shaken.of_a_variation(headline, _message(failed), [told, command]), item, report
    )
    report.sections = failed.sections
    remark(report, kind=kind)


def _check_it_applied(attempt: Attempt) -> tuple[int, str]:
    """Returns how many variations the run has really tried, 1 or 0, and the reason for a 0."""
    variation = attempt.variation
    notes = attempt.notes
    has_rank = variation.kind == "seed" or variation.number < notes.size
    found = notes.places if variation.kind == "late" else notes.threads.get(variation.number, {})
    is_met = has_rank and all(place in found for place in variation.where)
    return (1, "") if is_met else (0, f"it has no place for {variation.name}")


def _message(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message) if crash else report.longreprtext
