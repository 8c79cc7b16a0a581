import dataclasses
import faulthandler
import logging
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from multiprocessing.connection import Connection
from types import FrameType
from typing import TYPE_CHECKING, Any

import pytest

from .._compat import pytest_api, python_api, torch_api
from ..diagnosis.rules.review import as_finding
from ..errors import Misuse
from ..gathering.readers import Reader
from ..gathering.transfer import Sender
from ..launch.files import RankFiles
from ..marks import marker
from ..marks.body import Catalogue
from ..marks.options import SETTINGS
from ..protocol.orders import (
    Extend,
    HangUp,
    Invocation,
    Job,
    Leave,
    Phase,
    PostMortem,
    Step,
    Urgent,
    When,
)
from ..protocol.reports import Departure, Failure, Report
from ..unpatched import Real, unpatched
from . import ending, reporting, warmup
from .channel import Inbox, Outbox
from .debugger import Debugger, Line
from .interruption import Interrupter
from .membership import Membership
from .phases import PhaseRecorder

if TYPE_CHECKING:
    # It imports torch, which a template puts off until it is needed.
    from ..tracing.sampler import Sampler

_PLUGIN = "c10d-rank"


class Service:
    """A rank at work: it runs each phase of a test when told to, and reports it."""

    _files: RankFiles
    _inbox: Inbox
    _outbox: Outbox
    _interrupter: Interrupter
    _job: Job
    _case: marker.Case
    _debugger: Debugger
    _imports: warmup.ImportWatch

    def __init__(
        self, catalogue: Catalogue, run: Invocation, readers: list[Reader], *, is_forked: bool
    ) -> None:
        self._session = session = catalogue.session
        self._catalogue = catalogue
        self._is_forked = is_forked
        self._membership = Membership(run, self._depart)
        self._item: pytest.Item | None = None
        self._has_set_up = False
        self._teardown = Report("teardown")
        self._sampler: Sampler | None = None
        self.may_exit_in_full = False
        """It has left nothing behind that the end of the interpreter would wait for."""
        self._recorder = PhaseRecorder()
        self._gathered = Sender(readers)
        # Last, so that their hooks are the outermost.
        if readers:
            session.config.pluginmanager.register(self._gathered)
        session.config.pluginmanager.register(self._recorder)
        session.config.pluginmanager.register(self, _PLUGIN)

    def serve(self, connection: "Connection[Any, Any]", files: RankFiles) -> None:
        """Returns only in a spawned rank, which then has a pytest session of its own to end."""
        self._settle(connection, files)
        self._outbox.send(Report("start"))
        self._take_orders()

    def _take_orders(self) -> None:
        while True:
            order = self._receive()
            if isinstance(order, Job):
                self._run(order)
            elif isinstance(order, Step):
                # Only a thread that stands in for a stuck one gets these here.
                assert self._item is not None
                self._outbox.report(self._run_phase(self._item, order))
            else:
                self._leave(order)
                if order.exit:
                    return

    def _settle(self, connection: "Connection[Any, Any]", files: RankFiles) -> None:
        self._files = self._recorder.files = files
        if hasattr(os, "register_at_fork"):
            # A child of the test must never report in this rank's name.
            os.register_at_fork(after_in_child=connection.close)
        stack_file = files.open("stack")
        faulthandler.enable(stack_file)
        self._outbox = Outbox(connection, stack_file)
        pytest_api.move_base_temp(self._session.config, files.stem)
        _log_to(files.path("log"), self._session.config)
        self._interrupter = Interrupter()
        self._inbox = Inbox(connection, self._on_urgent)
        self._debugger = Debugger(Line(self._outbox.transmit, self._inbox.take_line))
        self._imports = warmup.ImportWatch()
        if self._session.config.stash[SETTINGS].diagnose:
            # Now, while a rank that was forked ahead of its test has nothing else to do.
            self._trace()

    def _trace(self) -> None:
        if self._sampler is None and sys.modules["torch.distributed"].is_available():
            from ..tracing.sampler import Sampler

            self._sampler = Sampler(self._files.path("trace"), self._inbox.listener)

    def _run(self, job: Job) -> None:
        try:
            item, self._case = job.body.load(self._catalogue)
        except Misuse as error:
            self._outbox.send(Report("join", "failed", (Failure("error", str(error)),)))
            return
        self._job, self._item, self._has_set_up = job, item, False
        self._debugger.rank, self._debugger.obstacle = job.rank, job.debugging.obstacle
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        # Only now has pytest handed over the warnings.
        self._outbox.report(self._with_findings(self._teardown, item))
        pytest_api.renew_request(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        self._outbox.begin("join", self._job.seconds)
        self._outbox.report(self._attempt("join", item, self._join))
        while isinstance(order := self._receive(), Step) and order.phase != "teardown":
            self._has_set_up = True
            self._outbox.report(self._run_phase(item, order))
        if isinstance(order, Step):
            self._teardown = self._run_phase(item, order)
            return True
        # Told to leave at once, by a controller that listens to nothing else.
        assert isinstance(order, Leave)
        if self._has_set_up:
            self._run_phase(item, Step("teardown", order.seconds))
        self._outbox.claim()
        self._inbox.held.appendleft(order)
        return True

    def _join(self) -> None:
        __tracebackhide__ = True
        assert self._item is not None
        # Left from a test that the controller expected to come next.
        pytest_api.tear_down_for(self._session, self._item)
        job = self._job
        with unpatched():
            if job.trace:
                self._trace()
            sampler = self._sampler
            with sampler.joining(job.rank, job.size, job.rules) if sampler else nullcontext():
                self._membership.join(job, self._case)

    def _run_phase(self, item: pytest.Item, step: Step) -> Report:
        hook = getattr(item.ihook, f"pytest_runtest_{step.phase}")
        arguments: dict[str, object] = {"item": item}
        if step.phase == "teardown":
            arguments["nextitem"] = step.next_test and self._catalogue.items.get(step.next_test)
        if step.phase == "call" and self._job.debugging.at_start:
            assert isinstance(item, pytest.Function)
            item.obj = self._debugger.from_the_start(item.obj)
        self._recorder.begin(keep_exceptions=self._job.debugging.after_failure)
        self._outbox.begin(step.phase, step.seconds)
        with self._sampler.auditing() if self._sampler else nullcontext():
            call: pytest.CallInfo[None] = pytest.CallInfo.from_call(
                lambda: self._interrupter.run(lambda: hook(**arguments)), step.phase
            )
        self._debugger.end_stepping()
        self._interrupter.come_back()
        if step.phase == "call":
            self._imports.look()
        if self._sampler:
            self._sampler.tally()
        report = self._recorder.report(item, step.phase, call)
        conduct = self._sampler.conduct() if self._sampler else None
        return dataclasses.replace(report, conduct=conduct) if conduct else report

    def _attempt(self, phase: Phase, item: pytest.Item, action: Callable[[], None]) -> Report:
        when: When = "setup" if phase == "join" else "teardown"
        call: pytest.CallInfo[None] = pytest.CallInfo.from_call(
            lambda: self._interrupter.run(action), when
        )
        self._interrupter.come_back()
        return self._recorder.report_privately(item, phase, call)

    def _with_findings(self, report: Report, item: pytest.Item) -> Report:
        return dataclasses.replace(
            report,
            properties=reporting.plain_properties(item),
            warnings=self._recorder.take_warnings(),
            gathered=self._gathered.take(),
            imported=self._imports.take(has_setup=self._case.backend.setup is not None),
            group_intact=self._membership.group_is_intact(),
            group_calls=None if self._sampler else self._membership.group_calls(),
        )

    def _leave(self, order: Leave) -> None:
        def leave() -> None:
            __tracebackhide__ = True
            try:
                if order.exit:
                    pytest_api.tear_down_for(self._session, None)
            finally:
                if order.destroy:
                    with unpatched():
                        self._membership.leave()
                        if not order.exit:
                            torch_api.forget_meshes()
            if order.exit and not (order.is_failed or self._job.body.is_program):
                # Less than the controller's limit, so that this message comes first.
                ending.settle(self._session.config, min(self._job.timeout, 0.8 * order.seconds))

        self._outbox.dump_stack_after(order.seconds)
        report = self._attempt("leave", self._item, leave) if self._item else Report("leave")
        warnings, gathered = self._recorder.take_warnings(), self._gathered.take()
        report = dataclasses.replace(report, warnings=warnings, gathered=gathered)
        if not order.exit:
            self._outbox.send(report)
            return
        ending.save_coverage()
        if self._is_forked or Real.thread_id() != self._interrupter.main:
            python_api.run_exit_handlers()
            self._outbox.send(report)
            Real.exit(0)
        if self._sampler:
            self._sampler.halt()
        self._outbox.send(dataclasses.replace(report, will_exit=True))
        self._outbox.dump_stack_after(order.seconds)
        self.may_exit_in_full = order.destroy and report.outcome == "passed"

    def conclude(self) -> None:
        """For a body that ends its process itself, and has made its last call."""
        if not self._outbox.claim():
            return
        self._imports.look()
        conduct = None
        if self._sampler:
            self._sampler.tally()
            conduct, self._sampler.finished = self._sampler.conduct(), True
        imported = self._imports.take(has_setup=False)
        self._outbox.send(Report("call", imported=imported, conduct=conduct, will_exit=True))
        self._outbox.dump_stack_after(self._outbox.phase_ends - Real.monotonic())

    def _depart(self, how: Departure) -> None:
        """Any thread may call it, between phases too."""
        failures = self._recorder.failed_subtests() if (phase := self._outbox.claim()) else ()
        if self._sampler:
            self._sampler.tally()
            if (conduct := self._sampler.conduct()) and conduct.breaches:
                found = as_finding(conduct.breaches)
                failures += (Failure("wrong", f"{found.headline}\n\n{found.detail}"),)
        ending.save_coverage()
        outcome: Any = "failed" if failures else "passed"
        self._outbox.send(Report(phase or "leave", outcome, failures, departure=how))

    def _on_urgent(self, order: Urgent) -> None:
        """The thread that calls this must stay free for further orders."""
        if isinstance(order, HangUp):
            Real.start_thread(torch_api.hang_up, ())
        elif isinstance(order, Extend):
            self._outbox.extend(order.seconds)
        elif phase := self._outbox.claim():
            self._interrupter.expect_stop()
            Real.start_thread(self._stop, (phase,))

    def _stop(self, phase: Phase) -> None:
        failures: tuple[Failure, ...] = ()
        try:
            if self._item and phase in ("setup", "call", "teardown"):
                failures = self._recorder.failures_so_far(self._item, phase, self._interrupter.main)
        finally:
            self._outbox.send(Report(phase, "stopped", failures))
        if self._interrupter.interrupt(torch_api.hang_up):
            self._take_orders()

    def _receive(self) -> Job | Step | Leave:
        self._interrupter.come_back()
        if self._sampler:
            self._sampler.finished = True
        try:
            while isinstance(order := self._inbox.take(), PostMortem):
                self._debugger.post_mortem(self._place_of(order.message))
            return order
        finally:
            if self._sampler:
                self._sampler.finished = False

    def _place_of(self, message: str | None) -> BaseException | FrameType | None:
        raised = self._recorder.raised
        if message not in raised and Real.thread_id() != self._interrupter.main:
            return sys._current_frames()[self._interrupter.main]
        return raised.get(message or "") or next(iter(raised.values()), None)


def of(config: pytest.Config) -> Service:
    found = config.pluginmanager.get_plugin(_PLUGIN)
    assert isinstance(found, Service)
    return found


def _log_to(path: str, config: pytest.Config) -> None:
    """pytest keeps log records in memory, where they would die with a killed rank."""
    if found := pytest_api.log_formatter(config):
        formatter, level = found
        handler = logging.FileHandler(path, encoding="utf-8", errors="replace", delay=True)
        handler.setFormatter(formatter)
        handler.setLevel(level or logging.NOTSET)
        logging.getLogger().addHandler(handler)
