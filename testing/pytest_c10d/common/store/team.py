"""Runs several users of one store at once.

Each user is a process, or a thread if processes cannot share the store.
"""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from ... import World
from .. import peers
from ..blocking import BackgroundCall

_LEAST_TURNS = 30
_RACE_SECONDS = 0.1
_EXTRA_SECONDS = 2


@dataclass(frozen=True)
class User:
    """One of the processes or threads that use the store at once."""

    index: int
    store: Any
    _world: World

    def share(self, topic: str, value: Any) -> list[Any]:
        """Publishes this user's value, and returns every user's value once all have given one.

        The values do not go through the store under test.
        """
        told = peers.share(self._world, topic, json.dumps(value), own=self.index) or {}
        return list(map(json.loads, told.values()))

    def meet(self, place: str) -> None:
        """Waits until every user has reached the barrier named `place`."""
        self.share(place, None)

    def race(self, until: Callable[[], bool] = lambda: True) -> Iterator[int]:
        """Yields the turns of a loop that overlaps the other users' loops, at any store's speed.

        While `until` does not hold, the race goes on for up to two seconds longer.
        """
        self.meet("race")
        turns = count()
        end = time.monotonic() + _RACE_SECONDS
        while time.monotonic() < end + (0 if until() else _EXTRA_SECONDS):
            yield next(turns)
        peers.tell(self._world, f"raced/{self.index}")
        # On a loaded machine another user may only now be starting.
        everyone = [f"raced/{index}" for index in range(self._world.size)]
        for turn in turns:
            yield turn
            if turn >= _LEAST_TURNS and peers.heard(self._world, *everyone):
                return


@dataclass(frozen=True)
class Team:
    """All the users of a store in one test."""

    world: World
    store: Any
    threads: bool
    """Whether the users are threads of rank 0, and not the ranks themselves."""

    def run(self, script: Callable[[User], None]) -> None:
        """Runs the script as every user at once."""
        __tracebackhide__ = True
        if not self.threads:
            try:
                script(User(self.world.rank, self.store, self.world))
            finally:
                # Otherwise the other users would race on against a user that has failed.
                peers.tell(self.world, f"raced/{self.world.rank}")
        elif self.world.rank == 0:
            run_threads(script, self.world, [self.store] * self.world.size)


def run_threads(script: Callable[[User], None], world: World, stores: list[Any]) -> None:
    """Runs the script on a thread for each of the stores, and raises the first failure."""
    __tracebackhide__ = True
    users = [User(index, store, world) for index, store in enumerate(stores)]
    running = [BackgroundCall(f"user {user.index}", partial(script, user)) for user in users]
    # The threads are checked as they end, since the rest may be waiting for one that has failed.
    while running:
        for call in [call for call in running if call.ends_within(0)]:
            call.result()
            running.remove(call)
