"""Stands in for a ranked item's setup, call and teardown in the controller."""

import contextlib
import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable

import pytest

from ..errors import Misuse, StartError
from ..marks import fingerprints, marker, shared
from ..marks.body import Body, MarkedTest
from ..marks.identity import key_of
from ..marks.options import DEFAULT_TIMEOUT, SETTINGS, seed_of
from ..protocol.orders import When
from ..protocol.reports import Expectation
from ..unpatched import unpatched
from ..verdict.decision import Verdict
from . import admission, plugin_objects, reporting
from .execution import Execution
from .gpus.placement import Placement, place
from .pools import Pools
from .retirement import retire


class RankedTest:
    """An item's phases as the controller runs them. Unless `given` one, it has a marked body."""

    def __init__(
        self,
        item: pytest.Function,
        pools: Pools,
        given: tuple[marker.Case, Body] | None = None,
        *,
        is_the_whole_test: bool = True,
    ) -> None:
        self._item, self._pools, self._given = item, pools, given
        self._is_the_whole_test = is_the_whole_test
        self._execution: Execution | None = None
        self._placement = Placement()
        self._expectations: list[Expectation] = []
        self._has_debugged = False
        self.verdict: Verdict | None = None
        """Of the last phase, until it has been put in a report."""
        self.pids: list[int] = []
        self.returned: list[bytes | None] = []
        self.output: list[tuple[str, str]] = []
        """Each rank's stdout and stderr, if the body is a program."""
        self.outer_timeout: float | None = None
        """pytest-timeout's limit for this test."""
        self.next_item: pytest.Item | None = None

    def setup(self) -> None:
        __tracebackhide__ = True
        produced = {} if self._given else shared.produce(self._item)
        if produced:
            # The ranks must be done with a shared fixture before that is torn down.
            self._item.addfinalizer(self.teardown)
        with unpatched():
            self._run("setup", functools.partial(self._set_up, produced))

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
            if execution:
                execution.close()
                if self._given and self._given[1].is_program:
                    self.output = execution.whole_output()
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
            first = self.verdict
            try:
                self.teardown()
            finally:
                both = [one for one in (first, self.verdict) if one]
                failed = (one for one in both if one.outcome == "failed")
                self.verdict = next(failed, next((one for one in both if one.causes), first))

    def refuse(self, message: str) -> None:
        __tracebackhide__ = True
        self.verdict = reporting.refusal(message)
        reporting.raise_for(self.verdict)

    def amend(self, report: pytest.TestReport) -> bool:
        """Put the verdict in the controller's report. False if the ranks had no part in it."""
        found, self.verdict = self.verdict, None
        if found:
            reporting.apply(found, self._item, report)
        if self._expectations:
            edits = [dataclasses.astuple(met) for met in dict.fromkeys(self._expectations)]
            vars(report).setdefault("c10d_expectations", []).extend(edits)
            self._expectations = []
        return found is not None

    def _set_up(self, produced: dict[str, object]) -> Verdict:
        item, pools, settings = self._item, self._pools, self._item.config.stash[SETTINGS]
        if not self._given:
            plugin_objects.check_none_is_needed(item.config)
        case, body = self._given or (
            marker.case_of(item),
            MarkedTest(key_of(item), fingerprints.of(item), shared.pack(produced)),
        )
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
            if wanted := self._placement.uncounted:
                lack = admission.Obstacle("", case.backend, wanted)
                self._placement.is_required = bool(admission.refusal_to_skip(lack, settings))
        limits = filter(None, (case.timeout or settings.timeout, self.outer_timeout))
        # The marker turns the checks off; only the option also spares the cost of the trace.
        diagnose = settings.diagnose if case.diagnose is None else case.diagnose
        self._execution = Execution(
            pools,
            pools.acquire(case, self._placement),
            min(limits, default=DEFAULT_TIMEOUT),
            live=item.config.getoption("capture") == "no",
            trace=settings.diagnose or diagnose or bool(case.rules),
            diagnose=diagnose,
        )
        expected = reporting.expected_of(item, case.backend)
        # A known failure is of a whole test: one call of several need not show it.
        is_whole = self._is_the_whole_test
        self._execution.expected = expected if is_whole else dataclasses.replace(expected, known=())
        return self._execution.set_up(body, case, self._placement, seed_of(item.config))

    def _say(self, text: str) -> None:
        """At once, and on stderr, which xdist's workers share with the terminal."""
        capture = self._item.config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            print(f"\nc10d: {text}", file=sys.stderr, flush=True)

    def _debug(self, verdict: Verdict) -> None:
        console = self._pools.console
        is_due = console.debugging.after_failure and verdict.outcome == "failed" and verdict.causes
        if is_due and self._execution and not (self._has_debugged or console.has_quit):
            self._has_debugged = True
            self._execution.debug(verdict, reporting.as_text(verdict, self._item.config))
        if console.has_quit:
            self._item.session.shouldstop = "the debugger was quit"

    def _run(self, when: When, phases: Callable[[], Verdict]) -> None:
        __tracebackhide__ = True
        item = self._item
        try:
            verdict = phases()
            self._debug(verdict)
        except BaseException as error:
            is_ctrl_c = isinstance(error, KeyboardInterrupt)
            if self._execution:
                self._execution.abandon(gently=is_ctrl_c)
            if isinstance(error, (Misuse, StartError)):
                self.refuse(str(error))
            # pytest-timeout raises a failure from its signal handler.
            if not (is_ctrl_c or isinstance(error, pytest.fail.Exception)):
                # No mark expects the runner itself to fail.
                self.refuse(f"the runner failed:\n{traceback.format_exc()}")
            raise
        execution = self._execution
        assert execution is not None
        section = "call" if self._given else when
        execution.take_output(functools.partial(item.add_report_section, section))
        reports, execution.reports = execution.reports, []
        reporting.pass_on(item, reports)
        if when == "setup":
            self.pids = [report.pid for report in verdict.result.reports]
        if when == "call":
            by_rank = {known.rank: known.report for known in verdict.result.ranks}
            each = map(by_rank.get, range(verdict.result.size))
            self.returned = [report.returned if report else None for report in each]
        if verdict.result.is_clean:
            self._expectations = [met for report in reports for met in report.expectations]
        self.verdict = verdict = reporting.warn(execution.take_warnings(), verdict)
        reporting.raise_for(verdict)
