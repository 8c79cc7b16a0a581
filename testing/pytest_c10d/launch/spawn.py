import time
from collections.abc import Mapping, Sequence
from typing import Any

from ..protocol.orders import Leave, Order
from ..protocol.reports import Exited, Heard, Imports
from .base import MOST_SPARES, RankProcess
from .interpreter import Interpreter
from .workspace import Workspace


class SpawnLauncher:
    """Each rank is a new interpreter."""

    def __init__(self, workspace: Workspace, env: Mapping[str, str]) -> None:
        self._workspace = workspace
        self._env = env
        self._spares: list[SpawnedRank] = []

    def start(self, count: int) -> list[RankProcess]:
        if any(spare.exited() for spare in self._spares):
            self.close()
        self._spawn_up_to(count)
        ranks: list[RankProcess] = list(self._spares[:count])
        del self._spares[:count]
        return ranks

    def stand_by(self, count: int) -> None:
        self._spawn_up_to(min(count, MOST_SPARES))

    def learn(self, imports: Imports) -> None:
        """A spawned rank imports for itself."""

    def finish(self, seconds: float) -> str | None:
        """Have the spares end their pytest sessions, so that a hook's start gets its finish."""
        for spare in self._spares:
            spare.send(Leave(seconds, exit=True, destroy=False, is_failed=False))
        limit = time.monotonic() + seconds
        for spare in self._spares:
            while not (exited := spare.exited()) and time.monotonic() < limit:
                time.sleep(0.02)
            if exited and exited != Exited(0):
                return f"a spare rank {exited.describe()}. Its output:\n{spare.output()}"
        return None

    def close(self) -> None:
        while self._spares:
            spare = self._spares.pop()
            spare.close()
            spare.files.discard()

    def _spawn_up_to(self, count: int) -> None:
        while len(self._spares) < count:
            self._spares.append(SpawnedRank(self._workspace, "rank", self._env))


class SpawnedRank(Interpreter):
    """A rank with an interpreter of its own."""

    started = False

    def send(self, command: Order) -> None:
        self.channel.send(command)

    def receive(self) -> Heard | None:
        # The exit is read first: a report sent just before the exit must not be missed.
        exited = self.exited()
        report: Heard | None = self.channel.receive()
        return report or exited

    def waitables(self) -> Sequence[Any]:
        return self.channel.waitables()
