import dataclasses
import faulthandler
import os
import sys
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, NoReturn

import pytest

from .._compat import pytest_api, python_api, torch_api
from ..errors import Misuse
from ..launch.files import RankFiles
from ..marks.body import CollectedTests
from ..protocol import orders
from ..protocol.orders import Invocation, Job, Leave, MeetEarly, Phase, RunPhase
from ..protocol.reports import Departure, Failure, Report
from ..session_state.finish_hooks import FinishHook
from ..unpatched import Real
from . import ending, generators
from .channel import Inbox, Outbox
from .debugger import Debugger, Line
from .interruption import Interrupter
from .membership import Membership
from .runner import Runner

_PLUGIN = "c10d-rank"


class Service:
    """A rank's loop: it takes the controller's orders, has them run, and sends the reports."""

    _inbox: Inbox
    _outbox: Outbox

    def __init__(
        self, collected: CollectedTests, run: Invocation, hooks: list[FinishHook], is_forked: bool
    ) -> None:
        self._is_forked, self._was_stopped = is_forked, False
        # What is made here is made once in a template, and not again in each of its ranks.
        self._interrupter = Interrupter()
        self._debugger = Debugger(
            Line(lambda text: self._outbox.transmit(text), lambda: self._inbox.take_line())
        )
        self._membership = membership = Membership(run, self._depart)
        self._runner = Runner(collected, membership, hooks, self._interrupter, self._debugger)
        self._last_report = Report("teardown")
        self.may_exit_in_full = False
        """It has left nothing behind that the end of the interpreter would wait for."""
        collected.session.config.pluginmanager.register(self, _PLUGIN)

    def serve(self, connection: "Connection[Any, Any]", files: RankFiles) -> None:
        """Returns only in a spawned rank, which then has a pytest session of its own to end."""
        if hasattr(os, "register_at_fork"):
            # A child of the test must never report in this rank's name.
            os.register_at_fork(after_in_child=connection.close)
            os.register_at_fork(after_in_child=generators.leave_to_the_os)
        stack_file = files.open("stack")
        faulthandler.enable(stack_file)
        self._outbox = Outbox(connection, stack_file)
        self._inbox = Inbox(connection, self._on_urgent, self._outbox.timer.tend)
        self._runner.settle(files)
        self._outbox.send(Report("start"))
        self._take_orders()

    def _take_orders(self) -> None:
        while True:
            order = self._receive()
            if isinstance(order, Job):
                self._run(order)
            elif isinstance(order, MeetEarly):
                self._runner.meet_early(order.job)
            elif isinstance(order, RunPhase):
                # For a test that ran whole, or in a thread that stands in for a stuck one.
                self._outbox.report(self._run_phase(order))
            else:
                self._leave(order)
                if order.exit:
                    return

    def _run(self, job: Job) -> None:
        try:
            item = self._runner.load(job)
        except Misuse as error:
            failed = Report("join", "failed", (Failure("error", str(error)),))
            if job.has_group:
                self._refuse(failed)
            else:
                self._outbox.send(failed)
            return
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        self._outbox.report(self._runner.complete(self._last_report))
        pytest_api.renew_request(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self) -> bool:
        runner = self._runner
        if runner.job.has_group:
            first = self._receive()
            assert isinstance(first, RunPhase)
            self._outbox.begin(first.phase, first.seconds)
            report = runner.join_and_run(first)
        else:
            self._outbox.begin("join", runner.job.seconds)
            report = runner.join()
        while not report.is_torn_down:
            self._outbox.report(report)
            if isinstance(order := self._receive(), RunPhase):
                report = self._run_phase(order)
                continue
            # Told to leave at once, by a controller that listens to nothing else.
            assert isinstance(order, Leave)
            report = self._run_phase(RunPhase("teardown", order.seconds))
            self._outbox.claim()
            self._inbox.held.appendleft(order)
        self._last_report = report
        return True

    def _refuse(self, failure: Report) -> None:
        """Answers the phases of a test that it could not load, when the first was due already."""
        while isinstance(order := self._receive(), RunPhase):
            self._outbox.send(dataclasses.replace(failure, phase=order.phase))
            failure = Report(order.phase)
        self._inbox.held.appendleft(order)

    def _run_phase(self, order: RunPhase) -> Report:
        self._outbox.begin(order.phase, order.seconds)
        return self._runner.run_phase(order)

    def _leave(self, order: Leave) -> None:
        self._outbox.timer.set(order.seconds)
        report = self._runner.leave(order)
        if not order.exit:
            self._outbox.send(report)
            return
        is_main = Real.thread_id() == self._interrupter.main
        is_a_program = self._runner.item and self._runner.job.body.is_a_program
        # A launcher kills the programs that are still running when one has failed.
        if is_a_program and is_main and not self._was_stopped and report.outcome == "passed":
            self._outbox.transmit(dataclasses.replace(report, will_exit=True))
            if not order.destroy:
                # A group that is freed waits for its unfinished calls.
                torch_api.hang_up()
            ending.wind_up_program()
            self.exit_python(0)
        if order.is_failed or not is_main or report.outcome != "passed":
            python_api.abandon_child_processes()
        if self._is_forked or is_a_program or not is_main:
            ending.run_exit_handlers()
            if is_main and not is_a_program:
                ending.finalize_what_is_left()
            self._outbox.send(report)
            Real.exit(0)
        ending.save_coverage()
        if self._runner.sampler:
            self._runner.sampler.end()
        self._outbox.send(dataclasses.replace(report, will_exit=True))
        self._outbox.timer.set(order.seconds)
        self.may_exit_in_full = order.destroy and report.outcome == "passed"

    def exit_python(self, status: int) -> NoReturn:
        if self._runner.sampler:
            self._runner.sampler.end()
        self._membership.forget_agent()
        ending.exit_python(status)

    def conclude(self) -> None:
        """For a body that ends its process itself, and has made its last call."""
        if not self._outbox.claim():
            return
        self._runner.imports.look()
        if sampler := self._runner.sampler:
            sampler.end_phase()
            sampler.finished = True
        imported = self._runner.imports.take(has_setup=False)
        self._outbox.send(Report("call", imported=imported, will_exit=True))
        self._outbox.timer.set(self._outbox.phase_ends - Real.monotonic())

    def _depart(self, how: Departure) -> None:
        """Any thread may call it, between phases too."""
        phase = self._outbox.claim()
        failures = self._runner.recorder.failed_subtests() if phase else ()
        if self._runner.sampler:
            self._runner.sampler.end_phase()
        ending.save_coverage()
        outcome: Any = "failed" if failures else "passed"
        self._outbox.send(Report(phase or "leave", outcome, failures, departure=how))

    def _on_urgent(self, order: orders.Urgent) -> None:
        """The thread that calls this must stay free for further orders."""
        if isinstance(order, orders.HangUp):
            Real.start_thread(torch_api.hang_up, ())
        elif isinstance(order, orders.Extend):
            self._outbox.extend(order.seconds)
        elif phase := self._outbox.claim():
            self._was_stopped = True
            self._interrupter.expect_stop()
            Real.start_thread(self._stop, (phase,))

    def _stop(self, phase: Phase) -> None:
        failures: tuple[Failure, ...] = ()
        item, recorder = self._runner.item, self._runner.recorder
        try:
            if item and phase in ("setup", "call", "teardown"):
                failures = recorder.failures_so_far(item, phase, self._interrupter.main)
        finally:
            self._outbox.send(self._runner.with_notes(Report(phase, "stopped", failures)))
        if self._interrupter.interrupt(torch_api.hang_up):
            self._take_orders()

    def _receive(self) -> Job | MeetEarly | RunPhase | Leave:
        self._interrupter.come_back()
        if sampler := self._runner.sampler:
            sampler.finished = True
        try:
            while isinstance(order := self._inbox.take(), orders.PostMortem):
                self._debugger.post_mortem(self._place_of(order.message))
            return order
        finally:
            if sampler:
                sampler.finished = False

    def _place_of(self, message: str | None) -> BaseException | FrameType | None:
        raised = self._runner.recorder.raised
        if message not in raised and Real.thread_id() != self._interrupter.main:
            return sys._current_frames()[self._interrupter.main]
        return raised.get(message or "") or next(iter(raised.values()), None)


def of(config: pytest.Config) -> Service:
    found = config.pluginmanager.get_plugin(_PLUGIN)
    assert isinstance(found, Service)
    return found
