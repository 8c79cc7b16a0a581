"""Holds a rank until its peers can get no further, or a thread until another has gone ahead."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import psutil

from ..tracing import threads
from ..tracing.tracer import Tracer
from ..unpatched import Real
from .board import Board, Post

_FIRST_PAUSE = 0.0003
_LONGEST_PAUSE = 0.005
_SHORTEST_BOUND = 0.005
_LOOKS_TO_BE_SURE = 2
_SETTLED = 0.03
"""The seconds after which a wait is taken to be blocked, and not for a call that is just ending."""
_MOST_STARVED = 2
"""How many times its bound a hold may last in real time, as it can on a busy machine."""
_WAITING_MODULES = ("threading", "queue")

Part = Literal["owed", "made", "none"]
"""This rank's part in a peer's call: still to be made, already made, or none at all."""
Look = Callable[[float], tuple[bool, float]]
"""A function that checks on a hold, given the seconds since the last check.

It returns whether the hold is over, and how many seconds count towards the hold's bound.
"""


class Holds:
    """The holds of one rank, with a time limit for each hold and a limit for all of them together.

    A hold needs a limit because the peer or thread that it waits for may sleep or poll.
    """

    def __init__(self, bound: float, seconds: float) -> None:
        self._bound = bound
        self._left = seconds
        self._bounds: dict[str, float] = {}

    def hold(self, place: str, look: Look) -> None:
        """Blocks until `look` says twice in a row that the hold is over, or until time is up."""
        bound = self._bounds.get(place, self._bound)
        began = Real.monotonic()
        counted = 0.0
        sure = 0
        last = began
        while sure < _LOOKS_TO_BE_SURE and last - began < min(self._left, bound * _MOST_STARVED):
            Real.sleep(min(max((last - began) / 8, _FIRST_PAUSE), _LONGEST_PAUSE))
            now = Real.monotonic()
            is_over, seconds = look(now - last)
            counted += seconds
            sure = sure + 1 if is_over else 0
            last = now
            if counted >= bound:
                break
        self._left -= last - began
        if sure < _LOOKS_TO_BE_SURE:
            # If this place is in a loop, the hold would run out each time, so its bound shrinks.
            self._bounds[place] = min(bound, max(bound / 4, _SHORTEST_BOUND))


class Peers:
    """A view of the other ranks, as the board and the operating system show them."""

    def __init__(
        self, board: Board, ranks: Sequence[int], own_part: Callable[[tuple[Any, ...]], Part]
    ) -> None:
        self._board = board
        self._ranks = ranks
        self._own_part = own_part
        self._began = 0.0
        self._processes: dict[int, psutil.Process] = {}
        self._cpu: dict[int, float] = {}
        self.phase = 0

    def begin_hold(self) -> Look:
        """Returns the `Look` for a new hold, which is over when no peer can get any further."""
        self._cpu.clear()
        self._began = Real.monotonic()
        return self._look

    def _look(self, seconds: float) -> tuple[bool, float]:
        posts = list(map(self._board.read, self._ranks))
        now = Real.monotonic()
        progress = []
        if any(post and now > post.urgent_at for post in posts):
            return True, seconds
        for post in posts:
            if post is None:
                progress.append(0.0)
            elif post.state != "finished" or post.phase < self.phase:
                activity, worked = self._activity(post)
                is_blocked = activity == "asleep" and self._is_blocked(post, now)
                if activity != "gone" and not is_blocked:
                    # Time in which a peer only waits for a processor does not count.
                    progress.append(seconds if activity == "asleep" else worked)
        return not progress, min(progress, default=0.0)

    def _is_blocked(self, post: Post, now: float) -> bool:
        """Tells whether a sleeping peer is blocked, so that a longer hold would not help it."""
        part = self._own_part(post.needs) if post.needs else "none"
        if part != "none":
            # If this rank has done its part, the peer is about to go on.
            return part == "owed"
        # A wait in a store does not say which rank it needs. It may be for a key that this rank
        # has just set, so it counts only from the start of the hold.
        since = post.since if post.needs else max(post.since, self._began)
        return post.state == "waiting" and now - since > _SETTLED

    def _activity(self, post: Post) -> tuple[Literal["gone", "asleep", "working"], float]:
        """Returns what a peer's process is doing, and its processor time since the last look."""
        try:
            if post.pid not in self._processes:
                self._processes[post.pid] = psutil.Process(post.pid)
            process = self._processes[post.pid]
            with process.oneshot():
                status = process.status()
                cpu = sum(process.cpu_times()[:2])
        except psutil.Error:
            return "gone", 0.0
        worked = cpu - self._cpu.get(post.pid, cpu)
        self._cpu[post.pid] = cpu
        if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED):
            return "gone", 0.0
        # Only Linux tells the state of the main thread.
        is_asleep = status == psutil.STATUS_SLEEPING if sys.platform == "linux" else not worked
        return "asleep" if is_asleep else "working", worked


def until_another_thread_calls(tracer: Tracer) -> Look:
    """Returns a `Look` whose hold is over once another thread makes a call, or none is able to."""
    serial = tracer.serial
    own = Real.thread_id()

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
