"""Adopts `torch.multiprocessing.spawn` and `start_processes`, and through them `elastic_launch`."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from multiprocessing import connection
from typing import Any

import pytest

from .._compat import multiprocessing_api
from .._compat.multiprocessing_api import Start
from ..controller.hooks import HOOKS
from ..controller.processes.pools import Pools
from ..controller.running.background import BackgroundTest
from ..controller.telling import reporting
from ..launch.torchrun_env import CLUSTER
from ..marks import marker
from ..marks.identity import key_of
from ..marks.options import SETTINGS
from ..protocol.orders import BareSession
from ..protocol.reports import Exited
from ..run_ranks.caller import Caller
from ..unpatched import unpatched
from . import bare_session
from .common import NO_BACKEND, WHY_NOT_ADOPTED
from .spawned_process import SpawnedProcesses

_DEADLINE = 300.0
"""The time that torch's own harness allows a test."""


class Spawns:
    """The interceptor that runs the current test's `start_processes` calls on ranks."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._open: list[SpawnCall] = []
        self._told: list[SpawnCall] = []
        """The launches whose failure an earlier phase of the test has reported."""
        self._session = bare_session.of(config, rewrites_asserts=False)
        # The pools are made now, so that they see which fixture a launch is for.
        self._pools = config.stash[HOOKS].controller.pools
        self.item: pytest.Item | None = None
        self.is_in_call = False
        multiprocessing_api.intercept(self._launch_for, self._wait)

    @contextlib.contextmanager
    def during(self, item: pytest.Item, *, is_call: bool) -> Iterator[None]:
        """Adopts the launches that are made during one phase of a test.

        A launch's failure fails the phase even if the test swallowed it, or never joined the
        processes.
        """
        __tracebackhide__ = True
        self.item = item
        self.is_in_call = is_call
        try:
            yield
            for launch in self._open:
                if launch not in self._told:
                    launch.raise_if_failed()
        except BaseException as error:
            self._told += (launch for launch in self._open if launch.has_caused(error))
            for text in filter(None, (launch.explain() for launch in self._open)):
                item.add_report_section("call", "diagnosis", text)
            raise
        finally:
            self.item = None

    def end_test(self) -> None:
        """Ends the test's launches.

        This comes after teardown, in which a fixture may still join or end the processes.
        """
        self._told.clear()
        while self._open:
            self._open.pop().close()

    def _launch_for(self, start: Start) -> "SpawnCall | None":
        """Returns the launch that takes over a call, or None to leave the call to torch."""
        item = self.item
        if not isinstance(item, pytest.Function):
            return None
        if why := self._refusal(item, start):
            item.stash[WHY_NOT_ADOPTED] = why
            return None
        item.stash.setdefault(WHY_NOT_ADOPTED, "")
        self._open.append(SpawnCall(item, start, self._session, self._pools))
        return self._open[-1]

    def _refusal(self, item: pytest.Function, start: Start) -> str | None:
        """Returns the reason why a call cannot be adopted, or None if it can."""
        is_count = type(start.size) is int
        reasons = {
            "its processes are forked, and so inherit its state": start.method == "fork",
            "on Windows, handles cannot be passed to a rank": sys.platform == "win32",
            "the run is under torchrun": CLUSTER in self._config.stash,
            "it reads its processes' output with capfd": any(
                name.startswith("capfd") for name in item.fixturenames
            ),
            "a fixture starts processes that may outlive the test": not (
                self.is_in_call or start.is_joined
            ),
            "it starts them from another thread": (
                threading.current_thread() is not threading.main_thread()
            ),
            "it starts no process, or more than --c10d-max-ranks": not (
                is_count and 1 <= start.size <= self._config.stash[SETTINGS].max_ranks
            ),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _wait(self, sentinels: Iterable[int], timeout: float | None = None) -> Any:
        """Waits for processes to exit, in place of `connection.wait` in `ProcessContext.join`."""
        __tracebackhide__ = True
        sentinels = list(sentinels)
        launch = next((one for one in self._open if one.sentinels.intersection(sentinels)), None)
        if launch is None:
            return connection.wait(sentinels, timeout)
        with launch.joining(for_good=timeout is None):
            return connection.wait(sentinels, timeout)


class SpawnCall:
    """The ranks that stand in for the processes of one call of `start_processes`."""

    _ranked: BackgroundTest

    def __init__(
        self, item: pytest.Function, start: Start, session: BareSession, pools: Pools
    ) -> None:
        self._item = item
        self._start = start
        self._session = session
        self._pools = pools
        self._pickled: list[bytes] = []
        self._alive: dict[int, int] = {}
        """For each running process's index, the descriptor that is closed to announce its exit."""
        self._statuses: dict[int, int] = {}
        self._has_ended = threading.Event()
        self._is_running = False
        self._is_joining = False
        self._failure: BaseException | None = None
        self._pids: list[int] = []
        self._handler: Any = None
        self.sentinels: set[int] = set()
        self._explanation = ""

    def add(self, pickled: bytes) -> tuple[int, int]:
        """Takes one pickled process, and starts all the ranks once it has the last.

        Returns the process's index, and a descriptor that becomes readable when the process has
        ended.
        """
        __tracebackhide__ = True
        index = len(self._pickled)
        sentinel, self._alive[index] = os.pipe()
        self.sentinels.add(sentinel)
        self._pickled.append(pickled)
        if len(self._pickled) == self._start.size:
            self._begin()
        return index, sentinel

    def pid(self, index: int) -> int:
        return self._pids[index]

    def status(self, index: int) -> int | None:
        """Returns a process's exit code, or None while it runs."""
        return self._statuses.get(index)

    @contextlib.contextmanager
    def joining(self, *, for_good: bool) -> Iterator[None]:
        """Wraps the test's wait for the processes, and afterwards raises the launch's failure.

        `for_good` says that the wait has no timeout.
        """
        __tracebackhide__ = True
        self._is_joining = True
        try:
            self._ranked.supervisor.watch.is_patient = not (for_good or self._start.is_joined)
            # The test's mocks can be lifted, because none of its code runs while it waits.
            with unpatched():
                yield
            self.raise_if_failed()
        finally:
            self._is_joining = False

    def raise_if_failed(self) -> None:
        """Raises the launch's failure, if all its processes have ended and it has one."""
        __tracebackhide__ = True
        self._finish_if_over()
        if self._failure:
            raise self._failure

    def has_caused(self, error: BaseException | None) -> bool:
        """Tells whether the error is this launch's failure, or was raised while handling it."""
        while error is not None and error is not self._failure:
            error = error.__context__
        return error is not None

    def explain(self) -> str:
        """Returns what the diagnosis found, if torch had an exception of its own to raise.

        The text is empty otherwise.
        """
        self._finish_if_over()
        return self._explanation

    def close(self) -> None:
        """Kills the processes that still run, and reports their exits to torch."""
        if self._is_running:
            self._ranked.kill()
            self._finish()
        self._tell_exits()

    def _begin(self) -> None:
        """Starts the ranks, and leaves them running while the test goes on."""
        __tracebackhide__ = True
        item = self._item
        settings = item.config.stash[SETTINGS]
        timeout = settings.timeout or _DEADLINE
        case = marker.Case(
            NO_BACKEND, self._start.size, timeout, False, "process", rules=settings.rules
        )
        body = SpawnedProcesses(
            Caller.now(case),
            dict(os.environ),
            tuple(self._pickled),
            test=key_of(item),
            variables=item.config.stash[HOOKS].changed_variables(),
            session=self._session,
            is_from_a_fork_server=self._start.method == "forkserver",
        )
        self._ranked = ranked = BackgroundTest(item, self._pools, case, body)
        try:
            error = reporting.exception_for(ranked.set_up(), item.config)
            if error:
                raise error
        except BaseException:
            ranked.tear_down()
            self._tell_exits()
            raise
        self._pids = [report.pid for report in ranked.supervisor.state.result.reports]
        # With join=False the test may mean to end a deadlock itself, so a deadlock is reported
        # only near the deadline.
        ranked.supervisor.watch.is_patient = not self._start.is_joined
        # A signal has to deliver a failure, because the test may be waiting for something else,
        # such as a queue that the processes will never fill.
        self._handler = signal.signal(signal.SIGURG, self._on_signal)
        self._is_running = True
        ranked.start(self._on_exit, self._on_end)

    def _finish_if_over(self) -> None:
        __tracebackhide__ = True
        if len(self._statuses) == self._start.size:
            self._finish()

    def _finish(self) -> None:
        """Waits for the ranks' verdict, and keeps its exception or its explanation."""
        __tracebackhide__ = True
        if not self._is_running:
            return
        self._is_running = False
        self._has_ended.wait()
        if signal.getsignal(signal.SIGURG) == self._on_signal:
            signal.signal(signal.SIGURG, self._handler)
        verdict = self._ranked.finish()
        config = self._item.config
        self._failure = reporting.exception_for(verdict, config)
        if verdict.causes and not self._failure:
            self._explanation = reporting.as_text(verdict, config)

    def _on_exit(self, index: int, exited: Exited) -> None:
        self._statuses[index] = -signal.SIGKILL if exited.status is None else exited.status
        os.close(self._alive.pop(index))

    def _on_end(self, must_tell: bool) -> None:
        """Announces the launch's end, and signals the main thread if the test must fail."""
        self._tell_exits()
        self._has_ended.set()
        if must_tell:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def _tell_exits(self) -> None:
        """Reports the processes that were given up on as killed, and only then wakes torch."""
        left, self._alive = self._alive, {}
        self._statuses.update(dict.fromkeys(left, -signal.SIGKILL))
        for descriptor in left.values():
            os.close(descriptor)

    def _on_signal(self, number: int, frame: object) -> None:
        """Raises the launch's failure in a test that is busy with something other than joining."""
        __tracebackhide__ = True
        if self._is_running and self._has_ended.is_set() and not self._is_joining:
            self.raise_if_failed()
        if callable(self._handler):
            self._handler(number, frame)
