"""Stands in for a ranked item's setup, call and teardown in the controller."""

import contextlib
import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable

import pytest

from .. import admission, marker
from ..errors import Misuse, StartError
from ..options import DEFAULT_TIMEOUT, SETTINGS
from ..unpatched import unpatched
from . import outcome, portraits
from .execution import Execution
from .fleet import Fleet
from .identity import key_of
from .merge import merge
from .records import Expectation, PhaseResult, When
from .retirement import retire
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

    @unpatched()
    def setup(self) -> None:
        __tracebackhide__ = True
        self._run("setup", self._set_up)

    @unpatched()
    def runtest(self) -> None:
        __tracebackhide__ = True
        assert self._execution is not None
        self._run("call", self._execution.call)

    @unpatched()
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

    def _set_up(self) -> PhaseResult:
        item, fleet = self._item, self._fleet
        self._case = case = marker.case_of(item)
        if fleet.has_lost_its_folder():
            retire(item, fleet, everything=True)
            fleet.start_afresh()
        retire(item, fleet)
        # Waiting for devices comes before any limit starts to run.
        self._seating = fleet.seat(case, admission.gated_gpus(item), item.nodeid, self._say)
        # The marker turns the checks off; only the option also spares the cost of the trace.
        by_default = item.config.stash[SETTINGS].diagnose
        diagnose = by_default if case.diagnose is None else case.diagnose
        self._execution = Execution(
            fleet,
            fleet.acquire(case, self._seating),
            self._timeout(),
            live=item.config.getoption("capture") == "no",
            trace=by_default or diagnose,
            diagnose=diagnose,
            is_green=functools.partial(outcome.is_green, item, case.backend),
        )
        portrait, seed = portraits.of(item), seed_of(item.config)
        return self._execution.set_up(key_of(item), portrait, case, self._seating, seed)

    def _say(self, text: str) -> None:
        """At once, and on stderr, which xdist's workers share with the terminal."""
        capture = self._item.config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            print(f"\nc10d: {text}", file=sys.stderr, flush=True)

    def _run(self, when: When, phases: Callable[[], PhaseResult]) -> None:
        __tracebackhide__ = True
        item = self._item
        try:
            result = phases()
        except BaseException as error:
            is_ctrl_c = isinstance(error, KeyboardInterrupt)
            if self._execution:
                self._execution.abandon(gently=is_ctrl_c)
            if isinstance(error, (Misuse, StartError)):
                self.refuse(str(error))
            if not is_ctrl_c:
                # No mark expects the runner itself to fail.
                self.refuse(f"the runner failed:\n{traceback.format_exc()}")
            raise
        execution = self._execution
        assert execution is not None
        execution.take_output(functools.partial(item.add_report_section, self._section or when))
        reports, execution.reports = execution.reports, []
        outcome.pass_on(item, reports)
        if merge(result).outcome == "passed":
            self._expectations = [met for report in reports for met in report.expectations]
        self._outcome = outcome.weigh(item, self._case.backend, result)
        self._outcome.raise_for_pytest()
