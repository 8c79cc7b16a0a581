"""Runs the phases of a test in a rank: join, pytest's setup, call and teardown, and leave."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

from ..._compat import pytest_api, torch_api
from ...launch.files import RankFiles
from ...marks import fingerprints
from ...marks.body import CollectedTests, shared_collector
from ...marks.marker import Case
from ...marks.options import SETTINGS
from ...protocol.orders import Job, Leave, Phase, RunPhase, TestKey, When
from ...protocol.reports import Report
from ...session_state.sender import Sender
from ...unpatched import unpatched
from .. import variables
from ..group.membership import Membership
from . import reporting
from .debugger import Debugger
from .interruption import Interrupter
from .recorder import PhaseRecorder

if TYPE_CHECKING:
    from ...shake.shaker import Shaker
    from ...tracing.sampler import Sampler


class Runner:
    """The part of a rank that runs each phase and returns its report. It never uses the channel."""

    job: Job
    _case: Case

    def __init__(
        self,
        collected: CollectedTests,
        membership: Membership,
        sender: Sender,
        interrupter: Interrupter,
        debugger: Debugger,
        files: RankFiles,
    ) -> None:
        self.interrupter = interrupter
        self._debugger = debugger
        self._collected = collected
        self._membership = membership
        self._sender = sender
        self._session = collected.session
        self.item: pytest.Item | None = None
        self.sampler: Sampler | None = None
        self._shaker: Shaker | None = None
        self._is_set_up = False
        """Whether pytest's hooks have begun to set the item up, and not yet to tear it down."""
        self.recorder = PhaseRecorder(files)
        # The recorder is registered last, so that its hooks are the outermost.
        self._session.config.pluginmanager.register(self.recorder)
        _keep_log(self._session.config, files)
        if self._session.config.stash[SETTINGS].diagnose:
            self._trace()

    def load(self, job: Job) -> pytest.Item:
        """Applies a job's variables, and returns the item that the job is to run."""
        variables.apply(job.env)
        item, self._case = job.body.load(self._collected)
        self.job = job
        self.item = item
        self._debugger.rank = job.rank
        self._debugger.obstacle = job.debugging.obstacle
        self._sender.begin(item, is_a_test=job.body.scope == "test")
        return item  # type: ignore[no-any-return]

    def join(self) -> Report:
        """Runs the join phase, which makes the test's group, and returns its report."""

        def join() -> None:
            __tracebackhide__ = True
            # Fixtures may have been kept for another test, which the controller expected next.
            pytest_api.tear_down_for(self._session, self.item)
            self._enter(self.job, self._case)
            self._shake(self.job)

        assert self.item is not None
        own = self.item.stash.get(fingerprints.OWN_PARAMETERS, ())
        return dataclasses.replace(self._attempt("join", join), own_parameters=own)

    def run_phase(self, order: RunPhase) -> Report:
        """Runs pytest's setup, call or teardown of the item, and returns its report."""
        item = self.item
        assert isinstance(item, pytest.Function)
        if order.phase == "teardown":
            report = self._tear_down(item, order.next_test)
        else:
            report = self._run_hooks(item, order.phase)
        if self.sampler:
            self.sampler.end_phase()
        return self.with_notes(report)

    def _tear_down(self, item: pytest.Function, next_test: TestKey | None) -> Report:
        following: Any = self._collected.get(next_test) if next_test else None
        if next_test and (following is None or next_test == self.job.body.test):
            # The next test does not run on ranks, or is this test again. The fixtures that the two
            # tests share stay.
            following = shared_collector(item, next_test)
        if self._is_set_up:
            return self._run_hooks(item, "teardown", nextitem=following)
        # This item was never set up, but fixtures of earlier tests may be due for teardown.
        return self._attempt("teardown", lambda: pytest_api.tear_down_for(self._session, following))

    def _run_hooks(self, item: pytest.Function, when: When, **arguments: object) -> Report:
        self._is_set_up = when != "teardown"
        debugging = self.job.debugging
        if when == "call" and debugging.at_start:
            item.obj = self._debugger.from_the_start(item.obj)
        self.recorder.begin(keep_exceptions=debugging.after_failure)

        def run() -> None:
            __tracebackhide__ = True
            if self._shaker:
                self._shaker.begin_phase()
            getattr(item.ihook, f"pytest_runtest_{when}")(item=item, **arguments)

        with self.sampler.watching_accesses() if self.sampler else contextlib.nullcontext():
            call: pytest.CallInfo[None] = pytest.CallInfo.from_call(
                lambda: self.interrupter.run(run), when
            )
        if self._shaker:
            self._shaker.end_phase()
        self._debugger.end_stepping()
        self.interrupter.come_back()
        return self.recorder.report(item, call)

    def with_notes(self, report: Report) -> Report:
        """Adds the store's notes to a report that was stopped or has an error of communication."""
        is_about_joining = report.outcome == "stopped" or any(
            one.source != "test" for one in report.failures
        )
        if is_about_joining:
            return dataclasses.replace(report, notes=self._membership.notes())
        return report

    def complete(self, teardown: Report) -> Report:
        """Returns the teardown's report with what is known only once pytest's protocol has ended.

        That is the warnings, the user properties, and the state of the session and of the group.
        """
        assert self.item is not None
        return dataclasses.replace(
            self._with_leftovers(teardown),
            properties=reporting.plain_properties(self.item),
            group_intact=self._membership.group_is_intact(),
            group_calls=None if self.sampler else self._membership.group_calls(),
        )

    def leave(self, order: Leave) -> Report:
        """Runs the leave phase, and returns its report.

        It tears down the remaining fixtures if the rank is to exit, and destroys the group if the
        order says so.
        """

        def leave() -> None:
            __tracebackhide__ = True
            try:
                if order.exit:
                    pytest_api.tear_down_for(self._session, None)
            finally:
                if order.destroy and not self.job.body.is_a_program:
                    with unpatched():
                        self._membership.leave()
                        if not order.exit:
                            torch_api.forget_meshes()

        return self._with_leftovers(self._attempt("leave", leave) if self.item else Report("leave"))

    def _enter(self, job: Job, case: Case) -> None:
        __tracebackhide__ = True
        with unpatched(), contextlib.ExitStack() as stack:
            if job.trace:
                self._trace()
            if self.sampler:
                stack.enter_context(self.sampler.joining(job.rank, job.size, job.rules))
            self._membership.join(job, case)

    def _shake(self, job: Job) -> None:
        """Closes the last test's `Shaker`, and makes a new one if this job is shaken."""
        if self._shaker:
            self._shaker.close()
            self._shaker = None
        if job.shake and self.sampler:
            from ...shake.shaker import Shaker

            self._shaker = Shaker(job.shake, job.rank, job.size, self.sampler.tracer)

    def _with_leftovers(self, report: Report) -> Report:
        warnings = self.recorder.take_warnings()
        gathered = self._sender.take()
        return dataclasses.replace(report, warnings=warnings, gathered=gathered)

    def _attempt(self, phase: Phase, action: Callable[[], None]) -> Report:
        """Runs an action outside pytest's hooks, and returns its outcome as the phase's report."""
        assert self.item is not None
        call: pytest.CallInfo[None] = pytest.CallInfo.from_call(
            lambda: self.interrupter.run(action), "setup" if phase == "join" else "teardown"
        )
        self.interrupter.come_back()
        return self.recorder.report_privately(self.item, phase, call)

    def _trace(self) -> None:
        """Starts to trace this rank's calls, unless that has begun already."""
        if self.sampler is None and sys.modules["torch.distributed"].is_available():
            # The sampler imports torch, which a spawned rank's conftest must be the first to do.
            from ...tracing.sampler import Sampler

            self.sampler = Sampler(self.recorder.files.path("trace"))


def _keep_log(config: pytest.Config, files: RankFiles) -> None:
    """Sends log records to a file, since pytest's copy in memory would die with a killed rank."""
    if found := pytest_api.log_formatter(config):
        formatter, level = found
        handler = logging.FileHandler(files.path("log"), "a", "utf-8", delay=True, errors="replace")
        handler.setFormatter(formatter)
        handler.setLevel(level or logging.NOTSET)
        logging.getLogger().addHandler(handler)
