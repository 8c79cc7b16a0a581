"""Stands in for a ranked item's setup, call and teardown in the controller."""

import contextlib
import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable

import pytest

from ..errors import Misuse, StartError
from ..marks import fingerprints, marker
from ..marks.body import Body, MarkedTest
from ..marks.identity import key_of
from ..marks.options import DEFAULT_TIMEOUT, SETTINGS, seed_of
from ..protocol.orders import When
from ..protocol.reports import Expectation
from ..unpatched import unpatched
from ..verdict.decision import Verdict
from . import admission, reporting
from .execution import Execution
from .gpus.placement import Placement, place
from .pools import Pools
from .retirement import retire


class RankedTest:
    """An item's phases as the controller runs them. Unless `given` one, it has a marked body."""

    def __init__(
        self, item: pytest.Function, pools: Pools, given: tuple[marker.Case, Body] | None = None
    ) -> None:
        self._item, self._pools, self._given = item, pools, given
        self._execution: Execution | None = None
        self._placement = Placement()
        self._verdict: Verdict | None = None
        self._expectations: list[Expectation] = []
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
            if self._placement.lease:
                # The next holder needs the memory that ending ranks still have.
                self._pools.reap()
                self._placement.lease.release()

    def run_whole(self) -> None:
        """All three phases as one, for an item whose own call has asked for it."""
        __tracebackhide__ = True
        try:
            self.setup()
            self.runtest()
        finally:
            first = self._verdict
            try:
                self.teardown()
            finally:
                failed = (one for one in (first, self._verdict) if one and one.outcome == "failed")
                self._verdict = next(failed, first)

    def refuse(self, message: str) -> None:
        __tracebackhide__ = True
        self._verdict = reporting.refusal(message)
        reporting.raise_for(self._verdict)

    def amend(self, report: pytest.TestReport) -> bool:
        """Put the verdict in the controller's report. False if the ranks had no part in it."""
        found, self._verdict = self._verdict, None
        if found:
            reporting.apply(found, self._item, report)
        if self._expectations:
            edits = [dataclasses.astuple(met) for met in dict.fromkeys(self._expectations)]
            report.c10d_expectations = edits  # type: ignore[attr-defined]
            self._expectations = []
        return found is not None

    def _set_up(self) -> Verdict:
        item, pools, settings = self._item, self._pools, self._item.config.stash[SETTINGS]
        marked = MarkedTest(key_of(item), fingerprints.of(item))
        case, body = self._given or (marker.case_of(item), marked)
        is_folder_gone = not pools.workspace.folder.is_dir()
        retire(item, pools, everything=is_folder_gone)
        if is_folder_gone:
            pools.start_afresh()
        if pools.leader:
            self._placement = Placement(pools.leader.cluster.local_ranks(case.size))
        else:
            # Waiting for devices comes before any limit starts to run.
            gpus = admission.gated_gpus(item)
            self._placement = place(case, gpus, settings.share_gpu, item.nodeid, self._say)
        limits = filter(None, (case.timeout or settings.timeout, self.outer_timeout))
        # The marker turns the checks off; only the option also spares the cost of the trace.
        diagnose = settings.diagnose if case.diagnose is None else case.diagnose
        self._execution = Execution(
            pools,
            pools.acquire(case, self._placement),
            min(limits, default=DEFAULT_TIMEOUT),
            live=item.config.getoption("capture") == "no",
            trace=settings.diagnose or diagnose,
            diagnose=diagnose,
        )
        self._execution.expected = reporting.expected_of(item, case.backend)
        return self._execution.set_up(body, case, self._placement, seed_of(item.config))

    def _say(self, text: str) -> None:
        """At once, and on stderr, which xdist's workers share with the terminal."""
        capture = self._item.config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            print(f"\nc10d: {text}", file=sys.stderr, flush=True)

    def _run(self, when: When, phases: Callable[[], Verdict]) -> None:
        __tracebackhide__ = True
        item = self._item
        try:
            verdict = phases()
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
        section = "call" if self._given else when
        execution.take_output(functools.partial(item.add_report_section, section))
        reports, execution.reports = execution.reports, []
        reporting.pass_on(item, reports)
        if verdict.result.is_clean:
            self._expectations = [met for report in reports for met in report.expectations]
        self._verdict = verdict
        reporting.raise_for(verdict)
