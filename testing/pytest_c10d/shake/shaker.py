"""Applies one variation in a rank. Seeds need nothing here, since the controller chooses them."""

import collections
import math
import os
import zlib
from pathlib import Path
from typing import Any

from ..protocol.trace import NEW_GROUP, POINT_TO_POINT, STORE, GroupKey, TracedCall
from ..protocol.variation import START, Shake
from ..tracing.accounts import Listener, Wait
from ..tracing.tracer import Tracer
from ..unpatched import Real, unpatched
from . import clocks, holding, notes
from .board import Board, Post


class Shaker(Listener):
    """The listener that applies a variation to one rank's calls, for one launch."""

    def __init__(self, shake: Shake, rank: int, size: int, tracer: Tracer) -> None:
        self._variation = shake.variation
        self._rank = rank
        self._tracer = tracer
        self._kind = shake.variation.kind
        self._is_chosen = rank == shake.variation.number
        self._pid = os.getpid()
        self._phase = 0
        with unpatched():
            self._board = Board(Path(shake.folder), size)
            self._notes = notes.Writer(Path(shake.folder), rank)
        self._holds = holding.Holds(shake.variation.hold, shake.seconds)
        others = [other for other in range(size) if other != rank]
        self._peers = holding.Peers(self._board, others, self._own_part)
        self._clocks = clocks.Clocks() if self._kind == "clock" and self._is_chosen else None
        self._transfers = collections.Counter[tuple[Any, ...]]()
        """How many sends and receives this rank has issued on each route."""
        self._numbers: dict[int, int] = {}
        """The number of each transfer among the transfers on its route, by the call's serial."""
        tracer.listeners.append(self)

    def close(self) -> None:
        self._tracer.listeners.remove(self)
        self._notes.close()

    def begin_phase(self) -> None:
        self._phase += 1
        self._peers.phase = self._phase
        self._post()
        self._be_late(START, "at the start")

    def end_phase(self) -> None:
        self._post(state="finished")

    def before_call(self) -> None:
        """Notes which thread is making a call, and holds the thread if it is to be late."""
        if self._kind not in ("plain", "thread"):
            return
        name = self._thread_name()
        if not name:
            return
        self._notes.note("thread", name)
        # The chosen rank holds the named thread. The other ranks hold their other threads, so that
        # the named thread is early there, and the ranks' orders are sure to differ.
        if self._kind == "thread" and (name in self._variation.where) == self._is_chosen:
            self._holds.hold(name, holding.until_another_thread_calls(self._tracer))

    def began(self, wait: Wait) -> None:
        """Notes the wait's timeout in a plain run, or posts the wait if a rank is to be late."""
        call = wait.call
        if self._kind == "plain" and (limit := wait.limit()):
            self._notes.note("timeout", float(f"{limit:.2g}"))
        if self._kind != "late":
            return
        if wait.issuing and call.op in POINT_TO_POINT:
            route = _route(call, self._rank)
            self._transfers[route] += 1
            self._numbers[call.serial] = self._transfers[route]
        if wait.is_blocking:
            urgent_at = wait.since + (wait.limit() or math.inf) / 2
            self._post(
                state="waiting", needs=self._needs(call), since=wait.since, urgent_at=urgent_at
            )

    def ended(self, wait: Wait, *, raised: bool = False, is_awaited_in_cpp: bool = False) -> None:
        """Posts that the call is over, and then moves the clocks or holds this rank, if due."""
        call = wait.call
        if raised:
            self._notes.note("raised")
        if is_awaited_in_cpp:
            self._post(state="maybe waiting", needs=self._needs(call))
        else:
            self._post()
        # torch's Python code follows a blocking call with a wait, and the call ends only there.
        goes_on = wait.issuing and wait.is_blocking and not is_awaited_in_cpp
        if raised or call.op == STORE or (goes_on and call.op != "monitored_barrier"):
            return
        if not wait.issuing:
            self._numbers.pop(call.serial, None)
        if self._clocks and call.op != NEW_GROUP:
            self._clocks.gained += clocks.JUMP
        place = f"{os.path.basename(call.line[0])}:{call.line[1]}"
        self._be_late(place, f"after the {call.title} at {place}")

    def _be_late(self, place: str, description: str) -> None:
        """Holds this rank until its peers can get no further, if it is to be late at `place`."""
        places = self._variation.where
        is_late = self._kind == "late" and self._is_chosen and self._is_main()
        if is_late and (not places or place in places):
            self._notes.note("held", (place, description))
            self._holds.hold(place, self._peers.begin_hold())

    def _post(self, **post: Any) -> None:
        if self._kind == "late" and self._is_main():
            self._board.post(self._rank, Post(self._pid, self._phase, **post))

    def _is_main(self) -> bool:
        """Tells whether this is the rank's main thread, and not a fork like a loader's worker."""
        return Real.thread_id() == self._tracer.main and os.getpid() == self._pid

    def _thread_name(self) -> str:
        """Returns the present thread's name, or "" for a thread that C++ has started."""
        known = (one for one in Real.threads() if one.ident == Real.thread_id())
        name = next((one.name for one in known), "")
        return "" if name.startswith("Dummy-") else name

    def _needs(self, call: TracedCall) -> tuple[Any, ...]:
        """Returns the call that a peer must make for `call` to end, in the form of `Post.needs`."""
        if call.group and call.op == NEW_GROUP:
            return _digest(call.group), 0
        if call.group and call.position is not None:
            return _digest(call.group), call.position + 1
        if call.group and call.serial in self._numbers:
            group, op, own, peer = _route(call, self._rank)
            return group, "send" if op == "recv" else "recv", peer, own, self._numbers[call.serial]
        return ()

    def _own_part(self, needs: tuple[Any, ...]) -> holding.Part:
        """Returns this rank's part in the call that a peer `needs`: owed, made, or none."""
        *route, number = needs
        if len(route) > 1:
            made = self._transfers[tuple(route)] if route[2] == self._rank else None
        else:
            groups = list(self._tracer.groups.values())
            made = next((one.issued for one in groups if _digest(one.key) == route[0]), None)
        if made is None:
            return "none"
        return "owed" if made < number else "made"


def _route(call: TracedCall, rank: int) -> tuple[Any, ...]:
    """Returns a transfer's route: the group's digest, the operation, this rank and the peer."""
    return _digest(call.group), call.op, rank, call.peer


def _digest(group: GroupKey | None) -> int:
    return zlib.crc32(repr(group).encode())
