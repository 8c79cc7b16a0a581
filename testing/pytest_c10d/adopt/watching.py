"""Watches the processes that are not adopted, and fails the test in which they go wrong."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from typing import Any

import psutil
import pytest

from .._compat import pools_api, pytest_api
from ..controller.shaking import attempt as shaking
from ..controller.telling import reporting
from ..diagnosis.findings import Deadlock, Finding
from ..diagnosis.wording import describe
from ..errors import RankFailure
from ..marks.options import SETTINGS
from ..protocol.rules import NCCL_RULES
from ..protocol.text import cut
from ..unpatched import Real, unpatched
from ..verdict import processes
from ..verdict.decision import Expected, Verdict, refusal
from ..watching import members
from ..watching.arrivals import Arrivals
from ..watching.members import Arrived
from ..watching.reaching import invite
from ..watching.world import World
from . import reaching
from .common import IS_WATCHED, NO_BACKEND, WHY_UNCHECKED
from .ticker import Ticker

_PATIENCE = 10.0
"""A test that waits no longer than this for its processes may mean to end a hang itself."""
_SECONDS_TO_NOTICE = 2.0
"""How long a test has to see by itself that its processes were ended."""
_PARTLY = "only some of its ranks could be reached, or pytest's own process is one of them"


class Watcher:
    """The reader of the traces that a test's own processes write.

    It reads them in a background thread, because the test itself may be blocked.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._settings = config.stash[SETTINGS]
        self._reach = reaching.of(config)
        rules = self._settings.rules or ()
        invite(self._reach.folder, rules)
        self._arrivals = Arrivals(self._reach.folder, rules, self._settings.diagnose)
        self._reach.on_unreachable = self._leave_unchecked
        self._lock = threading.RLock()
        self._main = Real.thread_id()
        self._item: list[pytest.Item] = []
        """The item whose phase is running. The list is empty between phases."""
        self._stuck_since: dict[World[Arrived], float] = {}
        self._found: list[tuple[World[Arrived], Finding]] = []
        self._lost = ""
        """Why processes that later tests may need were ended."""
        self._interrupt_at: float | None = None
        self._is_interrupting = False
        is_main = threading.current_thread() is threading.main_thread()
        self._can_interrupt = is_main and hasattr(signal, "pthread_kill")
        self._handler: Any = self._can_interrupt and signal.signal(signal.SIGURG, self._on_signal)
        self._ticker = Ticker(self._tick)
        config.add_cleanup(self._close)

    @contextlib.contextmanager
    def during(self, item: pytest.Item, *, is_last: bool) -> Iterator[None]:
        """Watches the processes during one phase of a test.

        A finding fails the phase, however the test itself has handled the end of its processes.
        """
        __tracebackhide__ = True
        self._item[:] = [item]
        own = None
        try:
            try:
                yield
            finally:
                self._item.clear()
        except (Exception, pytest.fail.Exception) as error:
            own = error
        with self._lock, unpatched():
            # unittest records a test's exception and does not raise it.
            raised = own or next(iter(pytest_api.recorded_errors(item)), None)
            verdict = self._conclude(item, raised, is_last)
        if verdict:
            reporting.end_phase(item, verdict)
        if own and self._lost and _is_for_lack_of_a_pool(own):
            raise RankFailure(f"{own}: {self._lost}") from own
        if own:
            raise own

    def end_test(self) -> None:
        """Resets the remaining worlds for the next test, and forgets processes that have left."""
        with self._lock, unpatched():
            for world in self._arrivals.worlds:
                world.begin_test()
            self._arrivals.drop_those_that_have_left()

    def _conclude(
        self, item: pytest.Item, own: BaseException | None, is_last: bool
    ) -> Verdict | None:
        """Reads the traces as a phase ends, and returns a verdict if the phase must fail.

        `own` is the exception that the test itself raised, if any.
        """
        self._stuck_since.clear()
        self._arrivals.take()
        for world in list(self._arrivals.worlds):
            found = world.conclude() or (own and world.calls_left_by_peers())
            if found:
                self._note(item, world, found)
        errors = [
            text for one in self._arrivals.worlds for text in reporting.warn_of_harms(one.watch)
        ]
        found_now = self._found
        self._found = []
        self._interrupt_at = None
        for world in dict.fromkeys([*self._arrivals.worlds, *(world for world, _ in found_now)]):
            if any(one.has_worked for one in world.members):
                item.stash[IS_WATCHED] = True
                item.stash[shaking.WHY_NOT] = "its processes are only watched"
                gaps = world.gaps() if is_last else []
                why_no_rules = "" if world.rules & NCCL_RULES else reporting.HAS_OWN_RULES
                item.stash.setdefault(reporting.REACH, []).append((why_no_rules, gaps))
        if is_last and self._arrivals.has_worked_apart():
            item.stash.setdefault(WHY_UNCHECKED, _PARTLY)
        if found_now:
            return _verdict(item, *found_now[0], own)
        return refusal(errors[0]) if errors else None

    def _tick(self) -> None:
        with self._lock:
            for item in self._item[:]:
                self._look(item)

    def _look(self, item: pytest.Item) -> None:
        """Reads the traces once during a phase, and interrupts a test that would wait for ever."""
        self._arrivals.take()
        if not (self._arrivals.worlds or self._lost):
            return
        now = Real.monotonic()
        module, seconds = pools_api.wait_of(self._main) or ("", 0.0)
        is_for_good = seconds > _PATIENCE
        open_tasks = (
            pools_api.open_tasks() if module.endswith(("pool", "_base", "process")) else None
        )
        for world in list(self._arrivals.worlds):
            found = world.look(open_tasks)
            since = self._stuck_since.pop(world, now)
            if isinstance(found, Deadlock) and not (is_for_good or now - since > _PATIENCE):
                self._stuck_since[world] = since
            elif found:
                self._note(item, world, found)
        # A pool that the test has built from queues or pipes cannot tell that its workers are gone.
        is_on_a_queue = self._lost and is_for_good and module.endswith(("queues", "connection"))
        if is_on_a_queue and not any(map(_is_running, pools_api.children())):
            self._interrupt_at = self._interrupt_at or now + _SECONDS_TO_NOTICE
        elif not self._found:
            self._interrupt_at = None
        if self._interrupt_at and now > self._interrupt_at and self._can_interrupt:
            self._interrupt_at = now + _SECONDS_TO_NOTICE
            self._is_interrupting = True
            signal.pthread_kill(self._main, signal.SIGURG)

    def _note(self, item: pytest.Item, world: World[Arrived], found: Finding) -> None:
        """Records a finding, and ends the world's processes if they cannot go on after it."""
        self._found.append((world, found))
        world.note_tracebacks()
        if not world.can_go_on_after(found):
            self._lost = f"the processes of an earlier test, {item.nodeid}, were ended: "
            self._lost += describe(found)[0]
            self._interrupt_at = Real.monotonic() + _SECONDS_TO_NOTICE
            members.end(world.members)
            self._arrivals.drop(world)

    def _leave_unchecked(self, why: str) -> None:
        for item in self._item[:]:
            item.stash.setdefault(WHY_UNCHECKED, why)

    def _on_signal(self, number: int, frame: object) -> None:
        """Raises in the main thread, if `_look` has asked for the test to be interrupted."""
        __tracebackhide__ = True
        if callable(self._handler):
            self._handler(number, frame)
        is_due, self._is_interrupting = self._is_interrupting, False
        if is_due and self._item and self._interrupt_at:
            # `_Interrupted` is not an `Exception`, so a loop that retries does not catch it.
            raise _Interrupted(f"it waits for processes that are gone: {self._lost}", pytrace=False)

    def _close(self) -> None:
        self._ticker.close()
        with unpatched():
            self._arrivals.take()
            members.end(list(self._arrivals.processes.values()))
        if self._can_interrupt and signal.getsignal(signal.SIGURG) == self._on_signal:
            signal.signal(signal.SIGURG, self._handler)


class _Interrupted(pytest.fail.Exception):  # type: ignore[misc, name-defined]
    """The failure that is raised in a test which would otherwise wait for ever."""


def _verdict(
    item: pytest.Item, world: World[Arrived], found: Finding, own: BaseException | None
) -> Verdict:
    """Returns the verdict for a finding, with the tracebacks and the test's own error as notes."""
    expected = (
        reporting.expected_of(item, NO_BACKEND) if isinstance(item, pytest.Function) else Expected()
    )
    notes = processes.notes_on(world.tracebacks)
    if own and not isinstance(own, _Interrupted):
        notes.append(f"The test then raised {type(own).__name__}: {cut(str(own).strip(), 2000)}")
    return processes.of_the_watched(len(world.members), found, expected, notes)


def _is_for_lack_of_a_pool(error: BaseException) -> bool:
    """Tells whether the error is one that a process pool raises when its workers are gone."""
    is_stopped = isinstance(error, ValueError) and "Pool not running" in str(error)
    return is_stopped or isinstance(error, (BrokenExecutor, BrokenPipeError, EOFError))


def _is_running(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
