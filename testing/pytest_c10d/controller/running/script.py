"""Launches a script as torchrun would, and watches its processes until they have ended."""

import contextlib
import json
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from ..._compat import pytest_api
from ...diagnosis import unproven
from ...diagnosis.findings import Finding
from ...launch.base import RankProcess, stacks_of
from ...launch.script import SECONDS_FOR_TORCH
from ...marks.body import Body
from ...marks.marker import Case
from ...protocol.orders import Program, Signal
from ...protocol.remarks import Gap
from ...protocol.reports import Exited, Failure
from ...protocol.trace import NEW_GROUP
from ...unpatched import unpatched
from ...verdict import processes
from ...verdict.decision import Verdict, warned
from ...verdict.processes import End
from ...verdict.results import Evidence
from ...watching.arrivals import Arrivals
from ...watching.members import Member
from ...watching.world import World
from ..processes.pools import Pools
from ..shaking.attempt import WHY_NOT
from ..telling import output, reporting
from .arrangement import Arrangement

_TICK = 0.05
_SECONDS_TO_END = 30.0
"""How long ranks have after a signal, before they are killed. torchrun allows the same."""
_LONGEST_TIMEOUT_AWAITED = 300.0
"""The longest timeout of a call that is waited for. A wait that only torch's default timeout would
end is thus a deadlock, even in a test with no deadline."""
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_NO_GROUP = ("anything, since the script's ranks made no call on a process group of them all", None)

FORMED_A_WORLD = pytest.StashKey[bool]()
"""The stash key for whether the ranks of an item's last script have all been in one group."""


@dataclass(frozen=True)
class Script(Body):
    """A test's body that is a file to run as a program."""

    scope = "part of the call"
    is_a_script = True
    program: Program


class _Launched(Member):
    """A process of the script that the runner has started itself, as a member of a world."""

    def __init__(self, process: RankProcess) -> None:
        super().__init__(process.files.trace)
        self._process = process

    def is_alive(self) -> bool:
        return self._process.receive() is None

    def take_traceback(self) -> str:
        return self._process.files.whole("failure")


class ScriptRun:
    """One launch of a script."""

    def __init__(self, item: pytest.Function, pools: Pools, case: Case, body: Script) -> None:
        self._item = item
        self._pools = pools
        self._body = body
        self._case = case
        self._ranks: Sequence[RankProcess] = ()
        self._ends: dict[int, End] = {}
        """How each rank has ended, by rank and in the order of the exits."""
        self._signals: list[int] = []
        self._arrivals: Arrivals | None = None
        item.stash[reporting.HAS_USED_RANKS] = True

    @unpatched()
    def run(self) -> tuple[Verdict, list[tuple[str, str]]]:
        """Runs the script to its end, and returns the verdict and each rank's stdout and stderr."""
        self._arranged = arranged = Arrangement(self._item, self._pools, self._case, self._body)
        gaps = None
        try:
            with self._passing_signals_on():
                self._start()
                verdict = self._judge(*self._watch())
                self._end_the_rest()
            self._item.stash[FORMED_A_WORLD] = self._has_formed_a_world()
            gaps = self._gaps()
            output.add_sections(self._item, "call", self._ranks)
            return verdict, [
                (r.files.whole("stdout"), r.files.whole("stderr")) for r in self._ranks
            ]
        finally:
            self._pools.leaving += self._ranks
            arranged.release(gaps, has_left=True)

    @property
    def _worlds(self) -> Sequence[World[Member]]:
        """Returns the worlds to diagnose.

        A script of size 1 may start worlds of its own, and then only those are of interest.
        """
        return self._arrivals.worlds if self._arrivals else [self._launched]

    def _start(self) -> None:
        plan = self._arranged.plan
        jobs = self._arranged.jobs
        self._ranks = self._pools.start(jobs.seats)
        for number, rank in enumerate(self._ranks):
            rank.send(jobs.of(number, 0)._replace(body=self._body.program))
        rules = jobs.common.rules
        self._launched = World(list(map(_Launched, self._ranks)), rules, plan.is_diagnosed)
        if plan.size == 1 and plan.is_traced:
            self._arrivals = Arrivals(
                Path(self._ranks[0].files.path("watch")), rules, plan.is_diagnosed
            )

    def _watch(self) -> tuple[Finding | None, float | None]:
        """Waits until the launch is over, and returns the diagnosis's finding and the timeout.

        The finding is None if there was none, and the timeout is None unless it has run out.
        """
        timeout = self._arranged.plan.timeout
        clock = time.monotonic
        deadline = clock() + timeout + SECONDS_FOR_TORCH
        given_up_at = math.inf
        loading = list(self._ranks)
        while self._tend() and not self._signals:
            if loading:
                loading = [rank for rank in loading if not rank.files.whole("loaded")]
                if not loading:
                    # The script's own time begins once every rank has imported torch.
                    deadline = clock() + timeout
            if (left := processes.seconds_left_to_the_rest([*self._ends.values()])) is not None:
                given_up_at = min(given_up_at, clock() + left)
            if clock() >= min(given_up_at, deadline):
                return None, timeout if given_up_at == math.inf else None
            seconds = min(deadline - clock(), _LONGEST_TIMEOUT_AWAITED)
            for world in self._worlds:
                if found := world.look(None, seconds):
                    return found, None
            time.sleep(_TICK)
        return None, None

    def _tend(self) -> bool:
        """Notes the exits, serves the store and shows the output. Tells whether any rank runs."""
        for number, rank in enumerate(self._ranks):
            if number in self._ends:
                continue
            exited = rank.receive()
            if isinstance(exited, Exited):
                self._ends[number] = End(number, exited, self._failure_of(rank), rank.files.stack())
        self._pools.workspace.check_exists()
        if agent := self._arranged.jobs.agent:
            agent.serve_if_called()
        if self._arrivals:
            self._arrivals.take()
        if self._pools.console.is_live:
            output.echo(self._ranks)
        return len(self._ends) < len(self._ranks)

    def _judge(self, found: Finding | None, expired: float | None) -> Verdict:
        """Returns the verdict on the launch, from the exits, the traces and what `_watch` found."""
        running = {n: rank for n, rank in enumerate(self._ranks) if n not in self._ends}
        stacks = stacks_of(running) if expired else {}
        ends = [*self._ends.values()]
        ends += (End(n, None, self._failure_of(r), stacks.get(n, "")) for n, r in running.items())
        concluded = [world.conclude() for world in self._worlds]
        last = (self._worlds or [self._launched])[-1]
        statuses = last.watch.statuses()
        plan = self._arranged.plan
        stderr = "".join(rank.files.peek("stderr") for rank in self._ranks)
        why = unproven.explain(statuses, last.watch.log) if plan.is_diagnosed else ""
        waits = (world.wait_for_the_finished() for world in self._worlds)
        verdict = processes.of_a_script(
            ends,
            plan.expected,
            finding=next(filter(None, [found, *concluded]), None),
            left_waiting=next(filter(None, waits), None),
            expired=expired,
            evidence=Evidence(statuses, last.watch.log.history(), stderr, why),
        )
        if verdict.causes:
            notes = [*dict.fromkeys(rank.files.whole("notes") for rank in self._ranks)]
            if len(last.members) > plan.size:
                notes += processes.notes_on(last.tracebacks)
            verdict = verdict._replace(notes=notes)
        for world in self._worlds:
            for text in self._arranged.warn(world.watch):
                verdict = warned(verdict, text)
        if attempt := self._arranged.attempt:
            attempt.take_notes(self._arranged.jobs.common, verdict)
            if len(last.members) > plan.size:
                self._item.stash[WHY_NOT] = (
                    "the script starts its own ranks, which are only watched"
                )
        return verdict

    def _end_the_rest(self) -> None:
        """Signals the ranks that still run, and waits for them to end.

        They get the signal that the runner has received, or else SIGTERM. A further signal to the
        runner ends the wait, and the ranks are then killed.
        """
        known = len(self._signals[:1])
        for rank in self._ranks:
            rank.send(Signal([*self._signals, signal.SIGTERM][0]))
        limit = time.monotonic() + _SECONDS_TO_END
        while self._tend() and time.monotonic() < limit and len(self._signals) == known:
            time.sleep(_TICK)
        if self._pools.console.is_live:
            output.echo(self._ranks, unfinished=True)

    def _failure_of(self, rank: RankProcess) -> Failure | None:
        """Returns the exception that has ended a rank, if any, noting whether xfail covers it."""
        if not (text := rank.files.whole("failure")):
            return None
        fields, classes = json.loads(text)
        failure = Failure(*fields)
        mark = pytest_api.evaluated_xfail(self._item)
        if mark is None or self._item.config.getoption("runxfail"):
            return failure
        named = mark.raises if isinstance(mark.raises, tuple) else (mark.raises or BaseException,)
        is_expected = any(getattr(cls, "__qualname__", None) in classes for cls in named)
        return failure._replace(expected=mark.reason if is_expected else None)

    def _has_formed_a_world(self) -> bool:
        """Tells whether all ranks have made a default group of the launch's size.

        For a script of size 1, a world of any size counts.
        """
        sizes = {rank.files.whole("world") for rank in self._ranks}
        return sizes == {str(len(self._ranks))} or (len(self._ranks) == 1 and any(sizes))

    def _gaps(self) -> list[Gap]:
        """Returns what the diagnosis and the rules could not check in this launch."""
        calls = (call for w in self._worlds for some in w.watch.log.last_calls for call in some)
        if self._has_formed_a_world() and any(call.op != NEW_GROUP for call in calls):
            return [gap for world in self._worlds for gap in world.gaps()]
        return [_NO_GROUP] if len(self._ranks) > 1 and self._arranged.plan.is_traced else []

    @contextlib.contextmanager
    def _passing_signals_on(self) -> Iterator[None]:
        """Holds back the signals that torchrun passes on to its ranks.

        When the block ends, this process gets the first signal that was held back.
        """
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [
            getattr(signal, name) for name in _PASSED_ON if is_main and hasattr(signal, name)
        ]
        handlers: dict[int, Any] = {
            number: signal.signal(number, lambda number, _: self._signals.append(number))
            for number in numbers
            if signal.getsignal(number) not in (signal.SIG_IGN, None)
        }
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for number in self._signals[:1]:
                signal.raise_signal(number)
