"""A rank at work: it runs each phase of a test when told to, and reports it."""

import atexit
import dataclasses
import faulthandler
import itertools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Generator
from contextlib import nullcontext
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from ... import _pytest_private, marker
from ...options import SETTINGS
from ..advice import NO_DEBUGGER
from ..files import RankFiles
from ..records import (
    Failure,
    Invocation,
    Job,
    Leave,
    Phase,
    RecordedWarning,
    Report,
    Step,
    TestKey,
    When,
)
from . import accepting, reporting, warmup
from .membership import Membership

if TYPE_CHECKING:
    # It imports torch, which a template puts off until it is needed.
    from ...diagnosis.sampler import Sampler


@dataclasses.dataclass
class Catalogue:
    """What a worker has collected."""

    items: dict[TestKey, pytest.Item] = dataclasses.field(default_factory=dict)
    problems: dict[str, str] = dataclasses.field(default_factory=dict)
    """The reports of collectors that failed or skipped, by node id."""

    def why_missing(self, test: TestKey) -> str:
        problems = [text for nodeid, text in self.problems.items() if test[1].startswith(nodeid)]
        if problems:
            return "\n".join(["could not collect this test:", *problems])
        return (
            f"did not collect {test[1]}. Every process must collect the same test ids: "
            "look for parameters that depend on time, chance or the process."
        )


class Service:
    _connection: "Connection[Any, Any]"
    _files: RankFiles
    _stack_file: int
    _job: Job

    def __init__(self, session: pytest.Session, catalogue: Catalogue, run: Invocation) -> None:
        self._session = session
        self._catalogue = catalogue
        self._membership = Membership(run)
        self._item: pytest.Item | None = None
        self._subtests: list[pytest.TestReport] = []
        self._warnings: list[RecordedWarning] = []
        self._teardown = Report("teardown")
        self._modules_seen = 0
        self._sampler: Sampler | None = None
        # Last, so that its hooks are the outermost.
        session.config.pluginmanager.register(self, "c10d-rank")

    def serve(self, connection: "Connection[Any, Any]", files: RankFiles) -> NoReturn:
        self._settle(connection, files)
        self._send(Report("start"))
        while True:
            command = self._receive()
            if isinstance(command, Leave):
                self._leave(command)
            elif isinstance(command, Job):
                self._run(command)
            else:
                self._send(Report(command.phase))

    def _settle(self, connection: "Connection[Any, Any]", files: RankFiles) -> None:
        self._connection, self._files = connection, files
        if hasattr(os, "register_at_fork"):
            # A child of the test must never report in this rank's name.
            os.register_at_fork(after_in_child=connection.close)
        self._stack_file = files.open("stack")
        faulthandler.enable(self._stack_file)
        _pytest_private.move_base_temp(self._session.config, files.stem)
        _log_to(files.path("log"), self._session.config)
        sys.breakpointhook = _refuse_breakpoint
        self._modules_seen = len(sys.modules)
        if self._session.config.stash[SETTINGS].diagnose:
            # Now, while a rank that was forked ahead of its test has nothing else to do.
            self._trace()

    def _trace(self) -> None:
        if self._sampler is None and sys.modules["torch.distributed"].is_available():
            from ...diagnosis.sampler import Sampler

            self._sampler = Sampler(self._files.path("trace"))

    def _run(self, job: Job) -> None:
        item = self._catalogue.items.get(job.test)
        if item is None:
            failure = Failure("error", self._catalogue.why_missing(job.test))
            self._send(Report("join", "failed", (failure,)))
            return
        self._job, self._item = job, item
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        # Only now has pytest handed over the warnings.
        self._send(self._with_findings(self._teardown, item))
        _pytest_private.renew_request(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        self._dump_stack_after(self._job.seconds)
        self._send(self._attempt("join", item, self._join))
        has_set_up = False
        while (step := self._receive()).phase != "teardown":
            has_set_up = True
            self._send(self._run_phase(item, step))
        self._teardown = self._run_phase(item, step) if has_set_up else Report("teardown")
        return True

    def _join(self) -> None:
        __tracebackhide__ = True
        assert self._item is not None
        # Left from a test that the controller expected to come next.
        _pytest_private.tear_down_for(self._session, self._item)
        job = self._job
        if job.trace:
            self._trace()
        with self._sampler.joining(job.rank, job.size) if self._sampler else nullcontext():
            self._membership.join(job, marker.case_of(self._item))

    def _run_phase(self, item: pytest.Item, step: Step) -> Report:
        self._dump_stack_after(step.seconds)
        hook = getattr(item.ihook, f"pytest_runtest_{step.phase}")
        arguments: dict[str, object] = {"item": item}
        if step.phase == "teardown":
            arguments["nextitem"] = step.next_test and self._catalogue.items.get(step.next_test)
        self._subtests.clear()
        call: pytest.CallInfo[None] = pytest.CallInfo.from_call(
            lambda: hook(**arguments), step.phase
        )
        report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        record = reporting.to_record(step.phase, report, self._subtests)
        return dataclasses.replace(record, expectations=accepting.take())

    def _attempt(self, phase: Phase, item: pytest.Item, action: Callable[[], None]) -> Report:
        """Run something that is not one of pytest's phases, so that no plugin hears of it."""
        when: When = "setup" if phase == "join" else "teardown"
        call: pytest.CallInfo[None] = pytest.CallInfo.from_call(action, when)
        if call.excinfo is None:
            return Report(phase)
        report = pytest.TestReport.from_item_and_call(item, call)
        reporting.annotate(item.config, report, call)
        return reporting.to_record(phase, report)

    def _with_findings(self, report: Report, item: pytest.Item) -> Report:
        imported = []
        if len(sys.modules) != self._modules_seen:
            imported = list(itertools.islice(list(sys.modules), self._modules_seen, None))
            self._modules_seen = len(sys.modules)
        recorded, self._warnings = self._warnings, []
        return dataclasses.replace(
            report,
            properties=reporting.plain_properties(item),
            warnings=tuple(recorded),
            imported=warmup.worth_learning(imported),
            group_intact=self._membership.group_is_intact(),
        )

    def _leave(self, command: Leave) -> None:
        def leave() -> None:
            __tracebackhide__ = True
            try:
                if command.exit:
                    _pytest_private.tear_down_for(self._session, None)
            finally:
                if command.destroy:
                    self._membership.leave()

        self._dump_stack_after(command.seconds)
        report = self._attempt("leave", self._item, leave) if self._item else Report("leave")
        if command.exit:
            _save_coverage()
            atexit._run_exitfuncs()
        self._send(report)
        if command.exit:
            os._exit(0)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        reporting.annotate(item.config, report, call)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A rank logs no report of its own, so this is a subtest's."""
        self._subtests.append(report)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self._warnings.append(reporting.plain_warning(warning_message))

    def _dump_stack_after(self, seconds: float) -> None:
        # faulthandler's own thread: a Python one cannot run while a C call holds the GIL.
        faulthandler.dump_traceback_later(min(max(seconds, 1e-3), 1e6), file=self._stack_file)

    def _send(self, report: Report) -> None:
        faulthandler.cancel_dump_traceback_later()
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        try:
            self._connection.send(report)
        except OSError:
            os._exit(1)

    def _receive(self) -> Any:
        if self._sampler:
            self._sampler.finished = True
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            os._exit(1)
        finally:
            if self._sampler:
                self._sampler.finished = False


def _log_to(path: str, config: pytest.Config) -> None:
    """pytest keeps log records in memory, where they would die with a killed rank."""
    if found := _pytest_private.log_formatter(config):
        formatter, level = found
        handler = logging.FileHandler(path, encoding="utf-8", errors="replace", delay=True)
        handler.setFormatter(formatter)
        handler.setLevel(level or logging.NOTSET)
        logging.getLogger().addHandler(handler)


def _refuse_breakpoint(*args: object, **kwargs: object) -> None:
    __tracebackhide__ = True
    pytest.fail(NO_DEBUGGER)


def _save_coverage() -> None:
    """Coverage saves in an exit handler, which `os._exit` does not run."""
    coverage = sys.modules.get("coverage")
    if coverage and (current := coverage.Coverage.current()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            current.stop()
            current.save()
