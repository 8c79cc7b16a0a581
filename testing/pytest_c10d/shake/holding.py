"""Holds a rank until its peers can get no further, or a thread until another has gone ahead."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import psutil

from ..tracing import threads
from ..tracing.tracer import Tracer
from ..unpatched import Real
from .board import Board, Post

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0003, 0.005
_SHORTEST_BOUND = 0.005
_LOOKS_TO_BE_SURE = 2
_SETTLED = 0.03
"""A wait that has lasted so long is not for a call which is just ending."""
_MOST_STARVED = 2
"""On a busy machine a hold may last so many times its bound."""
_WAITING_MODULES = ("threading", "queue")

Part = Literal["owed", "made", "none"]
"""This rank's part in a peer's call."""
Look = Callable[[float], tuple[bool, float]]
"""Given the time since the last look: whether the hold is over, and how much time counts."""


class Holds:
    """Bounds each hold, since whoever it waits for may sleep or poll, and all of them together."""

    def __init__(self, bound: float, seconds: float) -> None:
        self._bound, self._left = bound, seconds
        self._bounds: dict[str, float] = {}

    def hold(self, place: str, look: Look) -> None:
        bound, began = self._bounds.get(place, self._bound), Real.monotonic()
        counted, sure, last = 0.0, 0, began
        while sure < _LOOKS_TO_BE_SURE and last - began < min(self._left, bound * _MOST_STARVED):
            Real.sleep(min(max((last - began) / 8, _FIRST_PAUSE), _LONGEST_PAUSE))
            now = Real.monotonic()
            is_over, seconds = look(now - last)
            counted, sure, last = counted + seconds, (sure + 1) * is_over, now
            if counted >= bound:
                break
        self._left -= last - began
        if sure < _LOOKS_TO_BE_SURE:
            # In a loop, it would run out each time.
            self._bounds[place] = min(bound, max(bound / 4, _SHORTEST_BOUND))


class Peers:
    """The other ranks, as the board and the operating system show them."""

    def __init__(
        self, board: Board, ranks: Sequence[int], own_part: Callable[[tuple[Any, ...]], Part]
    ) -> None:
        self._board, self._ranks, self._own_part = board, ranks, own_part
        self._began = 0.0
        self._processes: dict[int, psutil.Process] = {}
        self._cpu: dict[int, float] = {}
        self.phase = 0

    def begin_hold(self) -> Look:
        self._cpu.clear()
        self._began = Real.monotonic()
        return self._look

    def _look(self, seconds: float) -> tuple[bool, float]:
        posts, now, progress = list(map(self._board.read, self._ranks)), Real.monotonic(), []
        if any(post and now > post.urgent_at for post in posts):
            return True, seconds
        for post in posts:
            if post is None:
                progress.append(0.0)
            elif post.state != "finished" or post.phase < self.phase:
                activity, worked = self._activity(post)
                if not (
                    activity == "gone" or (activity == "asleep" and self._is_blocked(post, now))
                ):
                    # Time in which a peer only waits for a processor does not count.
                    progress.append(seconds if activity == "asleep" else worked)
        return not progress, min(progress, default=0.0)

    def _is_blocked(self, post: Post, now: float) -> bool:
        if post.needs and (part := self._own_part(post.needs)) != "none":
            # If this rank has done its part, the peer is about to go on.
            return part == "owed"
        # Nothing tells for whom a store waits, and it may be for what this rank has just set.
        since = post.since if post.needs else max(post.since, self._began)
        return post.state == "waiting" and now - since > _SETTLED

    def _activity(self, post: Post) -> tuple[Literal["gone", "asleep", "working"], float]:
        """With the processor time that it has had since the last look."""
        try:
            if post.pid not in self._processes:
                self._processes[post.pid] = psutil.Process(post.pid)
            with (process := self._processes[post.pid]).oneshot():
                status, cpu = process.status(), sum(process.cpu_times()[:2])
        except psutil.Error:
            return "gone", 0.0
        worked, self._cpu[post.pid] = cpu - self._cpu.get(post.pid, cpu), cpu
        if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED):
            return "gone", 0.0
        # Only Linux tells the state of the main thread.
        is_asleep = status == psutil.STATUS_SLEEPING if sys.platform == "linux" else not worked
        return "asleep" if is_asleep else "working", worked


def until_another_thread_calls(tracer: Tracer) -> Look:
    serial, own = tracer.serial, Real.thread_id()

    def look(seconds: float) -> tuple[bool, float]:
        frames = sys._current_frames()
        others = (one.ident for one in Real.threads() if one.ident != own and one.ident in frames)
        are_blocked = all(
            ident in tracer.waits
            or frames[ident].f_globals.get("__name__") in _WAITING_MODULES
            or threads.role_of(frames[ident]) != "busy"
            for ident in others
            if ident is not None
        )
        return tracer.serial != serial or are_blocked, seconds

    return look
