import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

from .._compat import pytest_api, torch_api
from ..launch.files import RankFiles
from ..marks import fingerprints
from ..marks.body import CollectedTests
from ..marks.marker import Case
from ..marks.options import SETTINGS
from ..protocol.orders import Job, Leave, Phase, RunPhase, When
from ..protocol.reports import Report
from ..session_state.finish_hooks import FinishHook
from ..session_state.transfer import Sender
from ..unpatched import unpatched
from . import ending, reporting, variables, warmup
from .debugger import Debugger
from .interruption import Interrupter
from .item_phases import ItemPhases
from .membership import Membership
from .phases import PhaseRecorder

if TYPE_CHECKING:
    from ..shake.shaker import Shaker
    from ..tracing.sampler import Sampler


class Runner:
    """Runs the phases of a rank's tests, and gives a report of each. It knows no channel."""

    job: Job
    imports: warmup.ImportWatch
    _case: Case
    _early_error: Exception | None = None

    def __init__(
        self,
        collected: CollectedTests,
        membership: Membership,
        hooks: list[FinishHook],
        interrupter: Interrupter,
        debugger: Debugger,
    ) -> None:
        self.interrupter, self._debugger = interrupter, debugger
        self._log = _log_handler(collected.session.config)
        self._collected, self._membership, self._session = collected, membership, collected.session
        self.item: pytest.Item | None = None
        self.sampler: Sampler | None = None
        self._shaker: Shaker | None = None
        self.recorder, self._session_state = PhaseRecorder(), Sender(hooks)
        self._phases = ItemPhases(collected, self.recorder, self._run, self._attempt)
        # Last, so that their hooks are the outermost.
        if hooks:
            self._session.config.pluginmanager.register(self._session_state)
        self._session.config.pluginmanager.register(self.recorder)

    def settle(self, files: RankFiles) -> None:
        """In the rank's own process, which may have been forked since this was made."""
        self.recorder.files = files
        self.imports = warmup.ImportWatch()
        pytest_api.move_base_temp(self._session.config, files.stem)
        if self._log:
            self._log.baseFilename = files.path("log")
            logging.getLogger().addHandler(self._log)
        if self._session.config.stash[SETTINGS].diagnose:
            # Now, while a rank that was forked ahead of its test has nothing else to do.
            self._trace()

    def load(self, job: Job) -> pytest.Item:
        variables.apply(job.env)
        item, self._case = job.body.load(self._collected)
        self.job, self.item = job, item
        self._debugger.rank, self._debugger.obstacle = job.rank, job.debugging.obstacle
        return item  # type: ignore[no-any-return]

    def meet_early(self, job: Job) -> None:
        try:
            self._enter(job, job.body.load(self._collected)[1])
        except Exception as error:
            self._early_error = error

    def join(self) -> Report:
        def join() -> None:
            __tracebackhide__ = True
            if self._early_error:
                raise self._early_error
            # Left from a test that the controller expected to come next.
            pytest_api.tear_down_for(self._session, self.item)
            self._enter(self.job, self._case)
            self._shake(self.job)

        assert self.item is not None
        own = self.item.stash.get(fingerprints.OWN_PARAMETERS, ())
        return dataclasses.replace(self._attempt("join", join), own_parameters=own)

    def join_and_run(self, first: RunPhase) -> Report:
        """For a rank that has kept its group. Joining is reported as a part of its first phase."""
        joined = self.join()
        report = self.run_phase(first) if joined.outcome == "passed" else joined
        return dataclasses.replace(report, phase=first.phase, own_parameters=joined.own_parameters)

    def run_phase(self, order: RunPhase) -> Report:
        item = self.item
        assert isinstance(item, pytest.Function)
        report = self.with_notes(self._phases.run(item, order))
        if self.sampler:
            self.sampler.end_phase()
        return report

    def _run(
        self, item: pytest.Function, when: When, action: Callable[[], object]
    ) -> pytest.CallInfo[None]:
        debugging = self.job.debugging
        if when == "call" and debugging.at_start:
            item.obj = self._debugger.from_the_start(item.obj)
        self.recorder.begin(keep_exceptions=debugging.after_failure)

        def run() -> None:
            __tracebackhide__ = True
            if self._shaker:
                self._shaker.begin_phase()
            action()

        with self.sampler.watching_accesses() if self.sampler else contextlib.nullcontext():
            call: pytest.CallInfo[None] = pytest.CallInfo.from_call(
                lambda: self.interrupter.run(run), when
            )
        if self._shaker:
            self._shaker.end_phase()
        self._debugger.end_stepping()
        self.interrupter.come_back()
        if when == "call":
            self.imports.look()
        return call

    def with_notes(self, report: Report) -> Report:
        is_about_joining = report.outcome == "stopped" or any(
            one.source != "test" for one in report.failures
        )
        return (
            dataclasses.replace(report, notes=self._membership.notes())
            if is_about_joining
            else report
        )

    def complete(self, teardown: Report) -> Report:
        """Adds what is known only once pytest's protocol has ended, such as the warnings."""
        assert self.item is not None
        return dataclasses.replace(
            self._with_leftovers(teardown),
            properties=reporting.plain_properties(self.item),
            imported=self.imports.take(has_setup=self._case.backend.setup is not None),
            group_intact=self._membership.group_is_intact(),
            group_calls=None if self.sampler else self._membership.group_calls(),
        )

    def leave(self, order: Leave) -> Report:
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
            if order.exit and not order.is_failed and self.job.body.exits == "crash":
                # Less than the controller's limit, so that this message comes first.
                ending.settle(self._session.config, min(self.job.timeout, 0.8 * order.seconds))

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
        if self._shaker:
            self._shaker.close()
            self._shaker = None
        if job.shake and self.sampler:
            from ..shake.shaker import Shaker

            self._shaker = Shaker(job.shake, job.rank, job.size, self.sampler.tracer)

    def _with_leftovers(self, report: Report) -> Report:
        warnings, gathered = self.recorder.take_warnings(), self._session_state.take()
        return dataclasses.replace(report, warnings=warnings, gathered=gathered)

    def _attempt(self, phase: Phase, action: Callable[[], None]) -> Report:
        assert self.item is not None
        call: pytest.CallInfo[None] = pytest.CallInfo.from_call(
            lambda: self.interrupter.run(action), "setup" if phase == "join" else "teardown"
        )
        self.interrupter.come_back()
        return self.recorder.report_privately(self.item, phase, call)

    def _trace(self) -> None:
        if self.sampler is None and sys.modules["torch.distributed"].is_available():
            # It imports torch, which a template puts off until it is needed.
            from ..tracing.sampler import Sampler

            self.sampler = Sampler(self.recorder.files.path("trace"))


def _log_handler(config: pytest.Config) -> logging.FileHandler | None:
    """pytest keeps log records in memory, where they would die with a killed rank."""
    if not (found := pytest_api.log_formatter(config)):
        return None
    formatter, level = found
    handler = logging.FileHandler(os.devnull, encoding="utf-8", errors="replace", delay=True)
    handler.setFormatter(formatter)
    handler.setLevel(level or logging.NOTSET)
    return handler
