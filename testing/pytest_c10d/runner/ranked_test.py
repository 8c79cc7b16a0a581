"""Stands in for a ranked item's setup, call and teardown in the controller."""

import dataclasses
import functools
from collections.abc import Callable

import pytest

from .. import admission, marker
from ..errors import Misuse, StartError
from ..options import DEFAULT_TIMEOUT, SETTINGS
from . import outcome
from .execution import Execution
from .explain import explain
from .fleet import Crew, Fleet
from .identity import key_of
from .merge import merge
from .records import Expectation, PhaseResult, When
from .seating import Seating
from .site import seed_of


class RankedTest:
    def __init__(self, item: pytest.Function, fleet: Fleet) -> None:
        self._item = item
        self._fleet = fleet
        self._execution: Execution | None = None
        self._seating = Seating()
        self._outcome: outcome.Outcome | None = None
        self._expectations: list[Expectation] = []
        self._section: When | None = None
        self.outer_timeout: float | None = None
        """pytest-timeout's limit for this test."""
        self.next_item: pytest.Item | None = None

    def setup(self) -> None:
        __tracebackhide__ = True
        try:
            self._case = marker.case_of(self._item)
            retire(self._item, self._fleet, self._fleet.pools(surplus_only=True))
            # Waiting for devices comes before any limit starts to run.
            self._seating = seating = self._fleet.seat(self._case, admission.gated_gpus(self._item))
            crew = self._fleet.acquire(self._case, seating)
        except (Misuse, StartError) as error:
            self.refuse(str(error))
            raise
        live = self._item.config.getoption("capture") == "no"
        # The marker turns the checks off; only the option also spares the cost of the trace.
        by_default = self._item.config.stash[SETTINGS].diagnose
        diagnose = by_default if self._case.diagnose is None else self._case.diagnose
        execution = Execution(self._fleet, crew, self._timeout(), live=live, diagnose=diagnose)
        self._execution = execution
        test, seed, trace = key_of(self._item), seed_of(self._item.config), by_default or diagnose
        self._run("setup", lambda: execution.set_up(test, self._case, seating, seed, trace=trace))

    def runtest(self) -> None:
        __tracebackhide__ = True
        assert self._execution is not None
        self._run("call", self._execution.call)

    def teardown(self) -> None:
        __tracebackhide__ = True
        execution = self._execution
        try:
            if execution and not execution.is_over:
                next_test = key_of(self.next_item) if self.next_item else None
                self._run("teardown", lambda: execution.tear_down(next_test))
        finally:
            self._execution = None
            if self._seating.lease:
                # The next holder needs the memory that ending ranks still have.
                self._fleet.reap()
                self._seating.release()

    def run_whole(self) -> None:
        """All three phases as one, for an item whose own call has asked for it."""
        __tracebackhide__ = True
        self._section = "call"
        try:
            self.setup()
            self.runtest()
        finally:
            first = self._outcome
            try:
                self.teardown()
            finally:
                if first and (first.status == "failed" or not self._has_failed()):
                    self._outcome = first

    def _has_failed(self) -> bool:
        return self._outcome is not None and self._outcome.status == "failed"

    def refuse(self, message: str) -> None:
        __tracebackhide__ = True
        self._outcome = outcome.refusal(self._item, message)
        self._outcome.raise_for_pytest()

    def amend(self, report: pytest.TestReport) -> bool:
        """Put the ranks' outcome in the controller's report. False if they had no part in it."""
        found, self._outcome = self._outcome, None
        if found:
            found.apply(self._item, report)
        if self._expectations:
            edits = [dataclasses.astuple(met) for met in dict.fromkeys(self._expectations)]
            report.c10d_expectations = edits  # type: ignore[attr-defined]
            self._expectations = []
        return found is not None

    def _timeout(self) -> float:
        own = self._case.timeout or self._item.config.stash[SETTINGS].timeout
        return min(filter(None, (own, self.outer_timeout)), default=DEFAULT_TIMEOUT)

    def _run(self, when: When, phases: Callable[[], PhaseResult]) -> None:
        __tracebackhide__ = True
        execution, item = self._execution, self._item
        assert execution is not None
        try:
            result = phases()
        except BaseException:
            execution.abandon()
            raise
        execution.take_output(functools.partial(item.add_report_section, self._section or when))
        reports, execution.reports = execution.reports, []
        outcome.pass_on(item, reports)
        if merge(result).outcome == "passed":
            self._expectations = [met for report in reports for met in report.expectations]
        self._outcome = outcome.weigh(item, self._case.backend, result)
        self._outcome.raise_for_pytest()


def retire(item: pytest.Item, fleet: Fleet, pools: list[Crew]) -> None:
    """End kept ranks. What fails in their last teardown fails `item`, as pytest's own would."""
    __tracebackhide__ = True
    problems = []
    for pool in pools:
        live = item.config.getoption("capture") == "no"
        execution = Execution(
            fleet, pool, item.config.stash[SETTINGS].timeout or DEFAULT_TIMEOUT, live=live
        )
        result = execution.leave(exit=True)
        execution.take_output(
            lambda stream, text: item.add_report_section("teardown", stream, text)
        )
        if (verdict := merge(result)).outcome == "failed":
            problems.append(explain(verdict, result).summary)
    if problems:
        pytest.fail(
            "Ranks kept from earlier tests did not end well:\n" + "\n".join(problems), pytrace=False
        )
