import dataclasses
import time
from collections.abc import Callable, Collection, Sequence
from multiprocessing.connection import wait
from typing import get_args

from ..diagnosis.watch import Hold, Watch
from ..launch.base import RankProcess
from ..protocol.orders import Extend, HangUp, Order, Phase, Stop, When
from ..protocol.reports import Departure, Exited, PhaseResult, RankResult, Report, Said
from ..verdict.decision import Expected, is_lost
from .console import Console

_TICK = 0.05
_GRACE = 2.5
"""Once a test is lost, how long running peers have to fail in ways of their own."""
_BLIND_WAIT = 1.0
"""With no trace, how long after a failure its peers are taken to be waiting for it."""
_ANSWER_WAIT = 2.0
_STACK_WAIT = 1.5
_MOST_WAITABLES = 60
"""Windows' limit. Any ranks beyond it are heard at the next tick."""


class Supervisor:
    """Watches a test's ranks through each phase, and stops those that cannot finish it."""

    def __init__(
        self,
        ranks: Sequence[RankProcess],
        on_tick: Callable[[], None],
        diagnosis: Watch | None,
        without: Collection[int],
        console: Console,
    ) -> None:
        """`diagnosis` is None if ranks are not traced."""
        self._ranks = ranks
        self._on_tick = on_tick
        self._console = console
        self._diagnosis = diagnosis
        self._hung_up: set[int] = set()
        self.absent = set(without)
        """Ranks that have ended."""
        self.failed = set(without)
        """Ranks that failed or were stopped in an earlier phase."""
        self.departed: dict[int, Departure] = diagnosis.departed if diagnosis else {}
        self.may_exit = False
        """Whether exit 0 in the call is a pass."""
        self.on_exit: Callable[[int, Exited], None] | None = None
        """Hears of each exit in the call, which is then a pass whatever its status."""
        self._has_paused = False

    def send(self, order: Order) -> None:
        for number, rank in enumerate(self._ranks):
            if number not in self.absent:
                rank.send(order)

    def watch(self, phase: Phase, seconds: float, limit: float, expected: Expected) -> PhaseResult:
        """Wait until every rank has reported the phase, or waiting has lost its point.

        `seconds` is what is left of `limit`. While every failure so far is an expected one, the
        rest are heard out, since any of them may yet turn the test red.
        """
        results: dict[int, RankResult] = {}
        if phase == "start":
            results = {n: RankResult(n, Report(phase)) for n, r in self._present() if r.started}
        began = self._console.clock()
        deadline, next_look = began + seconds, began + _TICK
        failed_at = began if self.failed else None
        give_up: float | None = None
        while True:
            has_news = self._collect(phase, results)
            now = self._console.clock()
            if self._has_paused:
                self._has_paused = False
                self.send(Extend(deadline - now))
            busy = [n for n, _ in self._present() if not _is_done(results.get(n))]
            if not busy:
                return self._result(phase, results)
            if has_news and any(map(_is_trouble, results.values())):
                failed_at = failed_at or now
                so_far = self._result(phase, results, unheard=busy)
                give_up = (give_up or now + _GRACE) if is_lost(so_far, expected) else None
            if give_up is not None and now >= give_up:
                return self._result(phase, results, busy)
            if give_up is None and now >= deadline:
                return self._expire(phase, results, busy, limit)
            if phase not in ("start", "leave") and now >= next_look:
                next_look = now + _TICK
                hold: Hold = "free"
                if failed_at is not None:
                    hold = self._free_peers(results, busy, now - failed_at, deadline - now)
                if hold == "stop":
                    results |= {number: RankResult(number, stopped="waiting") for number in busy}
                    return self._result(phase, results)
                watch = self._diagnosis if hold == "free" and phase in get_args(When) else None
                if watch and (finding := watch.look(results, deadline - now)):
                    return dataclasses.replace(self._result(phase, results, busy), finding=finding)
            self._sleep([self._ranks[number] for number in busy])

    def stop(self, result: PhaseResult) -> PhaseResult:
        """Interrupt the ranks that were given up on, and add what they had been failing with."""
        results = {known.rank: known for known in result.ranks}
        awaited = {number: self._ranks[number] for number in results if results[number].stopped}
        if result.phase not in ("start", "leave"):
            for rank in awaited.values():
                rank.send(Stop())
            give_up = time.monotonic() + _ANSWER_WAIT
            while awaited and time.monotonic() < give_up:
                self._sleep(list(awaited.values()))
                for number, rank in list(awaited.items()):
                    event = rank.receive()
                    if event and not isinstance(event, Said):
                        del awaited[number]
                        heard = self._record(number, event)
                        if isinstance(event, Report) and event.departure:
                            self.departed[number] = event.departure
                            self.absent.add(number)
                        stack = results[number].stack or heard.stack
                        results[number] = dataclasses.replace(
                            heard, stopped=results[number].stopped, stack=stack
                        )
            # A rank that is stopped breaks its connections.
            self._hung_up.update(number for number in results if results[number].stopped)
        for rank in awaited.values():
            rank.kill()
        self.absent.update(awaited, (n for n, known in results.items() if known.exited))
        self.failed.update(n for n, known in results.items() if known.stopped or _is_trouble(known))
        return dataclasses.replace(result, ranks=tuple(results.values()))

    def await_exits(self, seconds: float) -> None:
        """Whatever the ranks say meanwhile is dropped."""
        give_up = time.monotonic() + seconds
        alive = [rank for _, rank in self._present()]
        while alive and time.monotonic() < give_up:
            self._sleep(alive)
            alive = [rank for rank in alive if not isinstance(rank.receive(), Exited)]

    def _free_peers(
        self, results: dict[int, RankResult], busy: list[int], waited: float, seconds_left: float
    ) -> Hold:
        failed = self.failed | {number for number, known in results.items() if _is_trouble(known)}
        hold: Hold = "hang up" if waited > _BLIND_WAIT else "free"
        if self._diagnosis:
            hold = self._diagnosis.hold(failed, busy, seconds_left)
        # Whoever then fails for the broken connection may in turn hold up others.
        fresh = failed - self._hung_up if hold in ("hang up", "stop") or self._hung_up else set()
        if not fresh:
            return hold
        if self._diagnosis:
            self._diagnosis.stop_following()
        self._hung_up |= fresh
        for number in fresh - self.absent:
            self._ranks[number].send(HangUp())
        return "hang up"

    def _present(self) -> list[tuple[int, RankProcess]]:
        return [(n, rank) for n, rank in enumerate(self._ranks) if n not in self.absent]

    def _collect(self, phase: Phase, results: dict[int, RankResult]) -> bool:
        has_news = False
        for number, rank in self._present():
            known = results.get(number)
            # One that has reported may still die while it waits for the rest, unless it may go.
            if known and (known.exited or (phase == "leave" and _is_done(known))):
                continue
            event = rank.receive()
            while isinstance(event, Said):
                self._has_paused = True
                event = self._console.converse(number, rank, event)
            if self.on_exit and isinstance(event, Exited):
                self.on_exit(number, event)
                self.departed[number] = "exited"
                self.absent.add(number)
                event = Exited(0)
            if self.may_exit and phase == "call" and event == Exited(0) and not known:
                event = Report(phase, departure="exited")
            if not event:
                continue
            if isinstance(event, Report) and event.departure:
                self.departed[number] = event.departure
                self.absent.add(number)
                if known or not (event.failures or event.departure == "exited"):
                    continue
            if isinstance(event, Report):
                assert event.phase == phase, f"rank {number} reported {event.phase} in {phase}"
                rank.started = True
            has_news, fresh = True, self._record(number, event)
            if known and known.report:
                ends_well = known.report.will_exit and event == Exited(0)
                report = dataclasses.replace(known.report, will_exit=False)
                exited = None if ends_well else fresh.exited
                fresh = dataclasses.replace(known, report=report, exited=exited, stack=fresh.stack)
            results[number] = fresh
        return has_news

    def _record(self, number: int, event: Report | Exited) -> RankResult:
        if isinstance(event, Report):
            return RankResult(number, event, after_hang_up=bool(self._hung_up))
        return RankResult(number, exited=event, stack=self._ranks[number].files.stack())

    def _result(
        self,
        phase: Phase,
        results: dict[int, RankResult],
        busy: Collection[int] = (),
        unheard: Collection[int] = (),
    ) -> PhaseResult:
        known = results | {
            number: dataclasses.replace(results.get(number, RankResult(number)), stopped="busy")
            for number in busy
        }
        return PhaseResult(
            phase,
            len(self._ranks),
            tuple(known.values()),
            absent=frozenset(self.absent.union(unheard)),
            follows_failure=bool(self.failed),
            departed=dict(self.departed),
        )

    def _expire(
        self, phase: Phase, results: dict[int, RankResult], busy: list[int], limit: float
    ) -> PhaseResult:
        """Each busy rank dumps its own stack at the deadline. Wait until those are whole."""
        stacks: list[str] = []
        give_up = time.monotonic() + _STACK_WAIT
        while True:
            before, stacks = stacks, [self._ranks[number].files.stack() for number in busy]
            if (all(stacks) and stacks == before) or time.monotonic() > give_up:
                break
            time.sleep(0.02)
        results |= {n: RankResult(n, stack=stack) for n, stack in zip(busy, stacks, strict=True)}
        return dataclasses.replace(self._result(phase, results, busy), expired=limit)

    def _sleep(self, ranks: Sequence[RankProcess]) -> None:
        self._on_tick()
        each = [rank.waitables() for rank in ranks]
        # A rank with nothing to wait on has closed its channel, and its exit is about to show.
        timeout = _TICK if all(each) else 0.002
        if waitables := list({id(one): one for several in each for one in several}.values()):
            wait(waitables[:_MOST_WAITABLES], timeout)
        else:
            time.sleep(timeout)


def _is_done(result: RankResult | None) -> bool:
    return result is not None and not (result.report and result.report.will_exit)


def _is_trouble(result: RankResult) -> bool:
    return bool(result.exited or (result.report and result.report.outcome == "failed"))
