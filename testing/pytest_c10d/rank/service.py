import dataclasses
import faulthandler
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from .._compat import pytest_api, python_api, torch_api
from ..diagnosis.rules.review import as_finding
from ..errors import Misuse
from ..launch.files import RankFiles
from ..marks import marker, shared
from ..marks.body import RETURNED, Catalogue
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
from ..protocol.reports import Departure, Failure, RecordedWarning, Report, Said
from ..unpatched import Real, unpatched
from . import accepting, ending, exceptions, reporting, warmup
from .debugger import Debugger, Line
from .inbox import Inbox
from .interruption import Interrupter
from .membership import Membership

if TYPE_CHECKING:
    # It imports torch, which a template puts off until it is needed.
    from ..tracing.sampler import Sampler

_PLUGIN = "c10d-rank"


class Service:
    """A rank at work: it runs each phase of a test when told to, and reports it."""

    _connection: "Connection[Any, Any]"
    _files: RankFiles
    _inbox: Inbox
    _interrupter: Interrupter
    _stack_file: int
    _job: Job
    _case: marker.Case
    _debugger: Debugger
    _imports: warmup.ImportWatch

    def __init__(self, catalogue: Catalogue, run: Invocation, *, is_forked: bool) -> None:
        self._session = session = catalogue.session
        self._catalogue = catalogue
        self._is_forked = is_forked
        self._membership = Membership(run, self._depart)
        self._item: pytest.Item | None = None
        self._has_set_up = False
        self._subtests: list[pytest.TestReport] = []
        self._warnings: list[RecordedWarning] = []
        self._teardown = Report("teardown")
        self._raised: dict[str, BaseException] = {}
        """For --pdb, the last phase's exceptions by message."""
        self._sampler: Sampler | None = None
        self._owed: list[Phase] = []
        """The phase that has yet to be reported. Whichever thread takes it out does that."""
        self._sending = threading.Lock()
        self.may_exit_in_full = False
        """It has left nothing behind that the end of the interpreter would wait for."""
        # Last, so that its hooks are the outermost.
        session.config.pluginmanager.register(self, _PLUGIN)

    def serve(self, connection: "Connection[Any, Any]", files: RankFiles) -> None:
        """Returns only in a spawned rank, which then has a pytest session of its own to end."""
        self._settle(connection, files)
        self._send(Report("start"))
        self._take_orders()

    def _take_orders(self) -> None:
        while True:
            order = self._receive()
            if isinstance(order, Job):
                self._run(order)
            elif isinstance(order, Step):
                # Only a thread that stands in for a stuck one gets these here.
                assert self._item is not None
                self._report(self._run_phase(self._item, order))
            else:
                self._leave(order)
                if order.exit:
                    return

    def _settle(self, connection: "Connection[Any, Any]", files: RankFiles) -> None:
        self._connection, self._files = connection, files
        if hasattr(os, "register_at_fork"):
            # A child of the test must never report in this rank's name.
            os.register_at_fork(after_in_child=connection.close)
        self._stack_file = files.open("stack")
        faulthandler.enable(self._stack_file)
        pytest_api.move_base_temp(self._session.config, files.stem)
        _log_to(files.path("log"), self._session.config)
        self._interrupter = Interrupter()
        self._inbox = Inbox(connection, self._on_urgent)
        self._debugger = Debugger(Line(self._transmit, self._inbox.take_line))
        self._imports = warmup.ImportWatch()
        if self._session.config.stash[SETTINGS].diagnose:
            # Now, while a rank that was forked ahead of its test has nothing else to do.
            self._trace()

    def _trace(self) -> None:
        if self._sampler is None and sys.modules["torch.distributed"].is_available():
            from ..tracing.sampler import Sampler

            self._sampler = Sampler(self._files.path("trace"))

    def _run(self, job: Job) -> None:
        try:
            item, self._case = job.body.load(self._catalogue)
        except Misuse as error:
            self._send(Report("join", "failed", (Failure("error", str(error)),)))
            return
        self._job, self._item, self._has_set_up = job, item, False
        self._debugger.rank, self._debugger.obstacle = job.rank, job.debugging.obstacle
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        # Only now has pytest handed over the warnings.
        self._report(self._with_findings(self._teardown, item))
        pytest_api.renew_request(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        self._begin("join", self._job.seconds)
        self._report(self._attempt("join", item, self._join))
        while isinstance(order := self._receive(), Step) and order.phase != "teardown":
            self._has_set_up = True
            self._report(self._run_phase(item, order))
        if isinstance(order, Step):
            self._teardown = self._run_phase(item, order)
            return True
        # Told to leave at once, by a controller that listens to nothing else.
        assert isinstance(order, Leave)
        if self._has_set_up:
            self._run_phase(item, Step("teardown", order.seconds))
        self._owed.clear()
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
        self._subtests.clear()
        self._raised.clear()
        self._begin(step.phase, step.seconds)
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
        report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        record = reporting.to_record(step.phase, report, self._subtests)
        if call.excinfo and any(failure.source != "test" for failure in record.failures):
            first = self._failures(item, step.phase, exceptions.displaced_by(call.excinfo.value))
            record = dataclasses.replace(record, failures=(*first, *record.failures))
        returned = item.stash.get(RETURNED, None) if step.phase == "call" else None
        conduct = self._sampler.conduct() if self._sampler else None
        return dataclasses.replace(
            record, expectations=accepting.take(), returned=returned, conduct=conduct
        )

    def _failures(
        self, item: pytest.Item, when: When, errors: Iterable[BaseException]
    ) -> tuple[Failure, ...]:
        """For exceptions that never reached pytest, the failures that they would have been."""
        calls = (pytest.CallInfo.from_call(_raising(error), when) for error in errors)
        reports = (item.ihook.pytest_runtest_makereport(item=item, call=call) for call in calls)
        failures = filter(None, map(reporting.failure_of, reports))
        return tuple(dataclasses.replace(failure, is_unwinding=True) for failure in failures)

    def _attempt(self, phase: Phase, item: pytest.Item, action: Callable[[], None]) -> Report:
        """Run something that is not one of pytest's phases, so that no plugin hears of it."""
        when: When = "setup" if phase == "join" else "teardown"
        call: pytest.CallInfo[None] = pytest.CallInfo.from_call(
            lambda: self._interrupter.run(action), when
        )
        self._interrupter.come_back()
        if call.excinfo is None:
            return Report(phase)
        report = pytest.TestReport.from_item_and_call(item, call)
        reporting.annotate(item.config, report, call, self._files)
        return reporting.to_record(phase, report)

    def _with_findings(self, report: Report, item: pytest.Item) -> Report:
        return dataclasses.replace(
            report,
            properties=reporting.plain_properties(item),
            warnings=self._take_warnings(),
            imported=self._imports.take(has_setup=self._case.backend.setup is not None),
            group_intact=self._membership.group_is_intact(),
            group_calls=None if self._sampler else self._membership.group_calls(),
        )

    def _take_warnings(self) -> tuple[RecordedWarning, ...]:
        recorded, self._warnings = self._warnings, []
        return tuple(recorded)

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
            if order.exit and not (order.is_failed or self._job.body.is_program):
                # Less than the controller's limit, so that this message comes first.
                ending.settle(self._session.config, min(self._job.timeout, 0.8 * order.seconds))

        self._dump_stack_after(order.seconds)
        report = self._attempt("leave", self._item, leave) if self._item else Report("leave")
        report = dataclasses.replace(report, warnings=self._take_warnings())
        if not order.exit:
            self._send(report)
            return
        ending.save_coverage()
        if self._is_forked or Real.thread_id() != self._interrupter.main:
            python_api.run_exit_handlers()
            self._send(report)
            Real.exit(0)
        if self._sampler:
            self._sampler.halt()
        self._send(dataclasses.replace(report, will_exit=True))
        self._dump_stack_after(order.seconds)
        self.may_exit_in_full = order.destroy and report.outcome == "passed"

    def conclude(self) -> None:
        """For a body that ends its process itself, and has made its last call."""
        if not self._claim():
            return
        self._imports.look()
        conduct = None
        if self._sampler:
            self._sampler.tally()
            conduct, self._sampler.finished = self._sampler.conduct(), True
        imported = self._imports.take(has_setup=False)
        self._send(Report("call", imported=imported, conduct=conduct, will_exit=True))
        self._dump_stack_after(self._phase_ends - Real.monotonic())

    def _depart(self, how: Departure) -> None:
        """Any thread may call it, between phases too."""
        failures = reporting.of_subtests(self._subtests) if (phase := self._claim()) else ()
        if self._sampler:
            self._sampler.tally()
            if (conduct := self._sampler.conduct()) and conduct.breaches:
                found = as_finding(conduct.breaches)
                failures += (Failure("wrong", f"{found.headline}\n\n{found.detail}"),)
        ending.save_coverage()
        outcome: Any = "failed" if failures else "passed"
        self._send(Report(phase or "leave", outcome, failures, departure=how))

    def _on_urgent(self, order: Urgent) -> None:
        """The thread that calls this must stay free for further orders."""
        if isinstance(order, HangUp):
            Real.start_thread(torch_api.hang_up, ())
        elif isinstance(order, Extend):
            # The old limit may have passed meanwhile, and left a dump.
            faulthandler.cancel_dump_traceback_later()
            with unpatched():
                os.ftruncate(self._stack_file, 0)
            if self._owed:
                self._dump_stack_after(order.seconds)
        elif phase := self._claim():
            self._interrupter.expect_stop()
            Real.start_thread(self._stop, (phase,))

    def _stop(self, phase: Phase) -> None:
        failures: tuple[Failure, ...] = ()
        try:
            if self._item and phase in ("setup", "call", "teardown"):
                errors = pytest_api.recorded_errors(self._item)
                errors += exceptions.unwinding(self._interrupter.main)
                failures = reporting.of_subtests(self._subtests)
                failures += self._failures(self._item, phase, errors)
        finally:
            self._send(Report(phase, "stopped", failures))
        if self._interrupter.interrupt(torch_api.hang_up):
            self._take_orders()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        reporting.annotate(item.config, report, call, self._files)
        if self._job.debugging.after_failure and call.excinfo:
            failure = reporting.failure_of(report)
            self._raised.setdefault(failure.message if failure else "", call.excinfo.value)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: "pytest.FixtureDef[Any]") -> None:
        __tracebackhide__ = True
        shared.refuse_to_run(fixturedef)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A rank logs no report of its own, so this is a subtest's."""
        self._subtests.append(report)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self._warnings.append(reporting.plain_warning(warning_message))

    def _begin(self, phase: Phase, seconds: float) -> None:
        self._dump_stack_after(seconds)
        self._phase_ends = Real.monotonic() + seconds
        self._owed.append(phase)

    def _claim(self) -> Phase | None:
        try:
            return self._owed.pop()
        except IndexError:
            return None

    def _report(self, report: Report) -> None:
        """Unless the phase has been reported as stopped."""
        if self._claim():
            self._send(report)

    def _dump_stack_after(self, seconds: float) -> None:
        # faulthandler's own thread: a Python one cannot run while a C call holds the GIL.
        faulthandler.dump_traceback_later(min(max(seconds, 1e-3), 1e6), file=self._stack_file)

    def _send(self, report: Report) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._transmit(report)

    def _transmit(self, message: Report | Said) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            # A full disk is the controller's to name.
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()  # type: ignore[union-attr]
        try:
            with self._sending:
                self._connection.send(message)
        except OSError:
            Real.exit(1)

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
        if message not in self._raised and Real.thread_id() != self._interrupter.main:
            return sys._current_frames()[self._interrupter.main]
        return self._raised.get(message or "") or next(iter(self._raised.values()), None)


def of(config: pytest.Config) -> Service:
    found = config.pluginmanager.get_plugin(_PLUGIN)
    assert isinstance(found, Service)
    return found


def _raising(error: BaseException) -> Callable[[], None]:
    def raise_it() -> NoReturn:
        __tracebackhide__ = True
        raise error

    return raise_it


def _log_to(path: str, config: pytest.Config) -> None:
    """pytest keeps log records in memory, where they would die with a killed rank."""
    if found := pytest_api.log_formatter(config):
        formatter, level = found
        handler = logging.FileHandler(path, encoding="utf-8", errors="replace", delay=True)
        handler.setFormatter(formatter)
        handler.setLevel(level or logging.NOTSET)
        logging.getLogger().addHandler(handler)
