"""A rank's main loop, from its first report to the end of its process."""

import dataclasses
import faulthandler
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, Literal, NoReturn

import pytest

from ..._compat import pytest_api, torch_api
from ...errors import Misuse
from ...launch.files import RankFiles
from ...marks.body import CollectedTests
from ...protocol import orders
from ...protocol.orders import Invocation, Job, Leave, Phase, RunPhase
from ...protocol.reports import Departure, Failure, Gathered, Report
from ...protocol.text import cut
from ...session_state.sender import Sender
from ...unpatched import Real
from .. import ending
from ..group.membership import Membership
from ..phases.debugger import Debugger, Line
from ..phases.interruption import Interrupter
from ..phases.runner import Runner
from .channel import Inbox, Outbox

_PLUGIN = "c10d-rank"


class Service:
    """The loop that takes the controller's orders, has them run, and sends the reports."""

    _inbox: Inbox
    _outbox: Outbox
    _may_skip_torch = _was_stopped = False
    _last_order: Leave
    _farewell: Report | None = None
    """The rank's report of its leave phase, which is held until pytest's session has ended."""

    def __init__(
        self,
        collected: CollectedTests,
        run: Invocation,
        sender: Sender,
        slow_imports: Callable[[], tuple[str, ...]],
    ) -> None:
        self._files = RankFiles(run.stem)
        self._sender = sender
        self._slow_imports = slow_imports
        self._interrupter = Interrupter()
        self._debugger = Debugger(
            Line(lambda text: self._outbox.transmit(text), lambda: self._inbox.take_line())
        )
        membership = Membership(run, self._depart)
        self._runner = Runner(
            collected, membership, sender, self._interrupter, self._debugger, self._files
        )
        self._last_report = Report("teardown")
        collected.session.config.pluginmanager.register(self, _PLUGIN)

    @property
    def has_left(self) -> bool:
        """Tells whether the rank has carried out the order to leave and exit."""
        return self._farewell is not None

    def serve(self, connection: "Connection[Any, Any]", *, may_skip_torch: bool) -> None:
        """Takes orders until one says to exit. pytest then ends its session, and `end` follows.

        `may_skip_torch` allows the rank to end quickly, without freeing torch.
        """
        self._may_skip_torch = may_skip_torch
        if hasattr(os, "register_at_fork"):
            # A child of the test must never report in this rank's name.
            os.register_at_fork(after_in_child=connection.close)
        stack_file = self._files.open("stack")
        faulthandler.enable(stack_file)
        self._outbox = Outbox(connection, stack_file)
        self._inbox = Inbox(connection, self._on_urgent)
        # With `gathered`, the session's hooks hear of this rank even if its first test loses it.
        self._outbox.send(Report("start", gathered=self._sender.take()))
        self._take_orders()

    def _take_orders(self) -> None:
        while True:
            order = self._receive()
            if isinstance(order, Job):
                self._run(order)
            elif isinstance(order, RunPhase):
                # Only a thread that stands in for a stuck main thread gets a phase's order here.
                self._outbox.report(self._run_phase(order))
            else:
                self._leave(order)
                if order.exit:
                    return

    def _run(self, job: Job) -> None:
        """Loads a job's test, and runs it inside the wrappers of pytest's protocol hook."""
        try:
            item = self._runner.load(job)
        except Misuse as error:
            self._outbox.send(Report("join", "failed", (Failure("error", str(error)),)))
            return
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        self._outbox.report(self._runner.complete(self._last_report))
        pytest_api.renew_request(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self) -> bool:
        """Joins the world, and then runs each phase of the test as the controller orders it."""
        self._outbox.begin("join", self._runner.job.seconds)
        report = self._runner.join()
        while report.phase != "teardown":
            self._outbox.report(report)
            order = self._receive()
            if isinstance(order, RunPhase):
                report = self._run_phase(order)
                continue
            # The controller has told the rank to leave at once, and waits for no other report.
            assert isinstance(order, Leave)
            report = self._run_phase(RunPhase("teardown", order.seconds))
            self._outbox.claim()
            self._inbox.held.appendleft(order)
        self._last_report = report
        return True

    def _run_phase(self, order: RunPhase) -> Report:
        self._outbox.begin(order.phase, order.seconds)
        return self._runner.run_phase(order)

    def _leave(self, order: Leave) -> None:
        self._outbox.dump_stack_in(order.seconds)
        report = self._runner.leave(order)
        if not order.exit:
            self._outbox.send(report)
            return
        self._last_order = order
        self._farewell = dataclasses.replace(report, slow_imports=self._slow_imports())
        if Real.thread_id() != self._interrupter.main:
            self._was_stopped = True
            self.end()

    def end(self, problem: str = "", gathered: Gathered | None = None) -> NoReturn:
        """Sends the last report, with what came of pytest's session, and ends the process."""
        report = self._farewell
        order = self._last_order
        assert report is not None
        is_a_program = bool(self._runner.item and self._runner.job.body.is_a_program)
        has_ended_well = report.outcome == "passed" and not self._was_stopped
        if problem:
            failure = Failure("error", problem.strip().rpartition("\n")[2], traceback=cut(problem))
            report = dataclasses.replace(
                report, outcome="failed", failures=(*report.failures, failure)
            )
        ending.save_coverage()
        gathered = gathered or report.gathered
        self._outbox.transmit(dataclasses.replace(report, gathered=gathered, will_exit=True))
        if is_a_program and has_ended_well:
            if not order.destroy:
                # A group that is freed waits for its unfinished calls.
                torch_api.hang_up()
            ending.wind_up()
            self.exit_python(0)
        is_sound = has_ended_well and order.destroy
        if is_sound and not self._may_skip_torch:
            self.exit_python(0)
        self._stop_own_threads()
        ending.end_quickly(0, is_sound=is_sound)

    def exit_python(self, status: int) -> NoReturn:
        """Stops the runner's own threads, and ends the process by Python's own exit."""
        self._stop_own_threads()
        ending.end_as_python(status)

    def conclude(self) -> None:
        """Reports the call phase as passed, for a body that will end its process itself.

        The body calls this once it has made its last `torch.distributed` call.
        """
        if not self._outbox.claim():
            return
        if sampler := self._runner.sampler:
            sampler.end_phase()
            sampler.finished = True
        self._outbox.send(Report("call", slow_imports=self._slow_imports(), will_exit=True))
        self._outbox.dump_stack_in(self._outbox.phase_ends - Real.monotonic())

    def _stop_own_threads(self) -> None:
        self._inbox.close()
        if self._runner.sampler:
            self._runner.sampler.end()

    def _depart(self, how: Departure) -> None:
        """Tells the controller that this rank is about to die or freeze on purpose.

        Any thread may call it, and it may be called between phases too.
        """
        phase = self._outbox.claim()
        failures = self._runner.recorder.failed_subtests() if phase else ()
        if self._runner.sampler:
            self._runner.sampler.end_phase()
        ending.save_coverage()
        outcome: Literal["failed", "passed"] = "failed" if failures else "passed"
        self._outbox.send(Report(phase or "leave", outcome, failures, departure=how))

    def _on_urgent(self, order: orders.Urgent) -> None:
        """Carries out an urgent order: to hang up, to extend the phase's time, or to stop.

        Whatever may block goes to a new thread, since the caller must stay free for further orders.
        """
        if isinstance(order, orders.HangUp):
            Real.start_thread(torch_api.hang_up, ())
        elif isinstance(order, orders.Extend):
            self._outbox.extend(order.seconds)
        elif phase := self._outbox.claim():
            self._was_stopped = True
            self._interrupter.expect_stop()
            Real.start_thread(self._stop, (phase,))

    def _stop(self, phase: Phase) -> None:
        """Reports the phase as stopped, and interrupts the main thread.

        If the main thread is stuck, this thread takes the further orders in its place.
        """
        failures: tuple[Failure, ...] = ()
        item = self._runner.item
        recorder = self._runner.recorder
        try:
            if item and phase in ("setup", "call", "teardown"):
                failures = recorder.failures_so_far(item, phase, self._interrupter.main)
        finally:
            self._outbox.send(self._runner.with_notes(Report(phase, "stopped", failures)))
        if self._interrupter.interrupt(torch_api.hang_up):
            self._take_orders()

    def _receive(self) -> Job | RunPhase | Leave:
        """Waits for the next order to carry out, and opens the debugger meanwhile if asked to."""
        self._interrupter.come_back()
        if sampler := self._runner.sampler:
            sampler.finished = True
        try:
            order = self._inbox.take()
            while isinstance(order, orders.PostMortem):
                self._debugger.post_mortem(self._place_of(order.message))
                order = self._inbox.take()
            return order
        finally:
            if sampler:
                sampler.finished = False

    def _place_of(self, message: str | None) -> BaseException | FrameType | None:
        """Returns where the debugger should open: an exception, or the stuck thread's frame."""
        raised = self._runner.recorder.raised
        if message not in raised and Real.thread_id() != self._interrupter.main:
            return sys._current_frames()[self._interrupter.main]
        return raised.get(message or "") or next(iter(raised.values()), None)


def of(config: pytest.Config) -> Service:
    """Returns the `Service` of the rank whose pytest run has this config."""
    found = config.pluginmanager.get_plugin(_PLUGIN)
    assert isinstance(found, Service)
    return found
