import time
from collections.abc import Sequence
from typing import Any

from ..protocol.orders import Leave, Order, Startup
from ..protocol.reports import Exited, Imports, Message
from .base import RankProcess, Spares
from .interpreter import Interpreter
from .workspace import Workspace


class SpawnLauncher:
    """Each rank is a new interpreter."""

    def __init__(self, workspace: Workspace, startup: Startup) -> None:
        self._spares = Spares(lambda: SpawnedRank(workspace, "rank", startup))

    def start(self, count: int) -> list[RankProcess]:
        if any(spare.exited() for spare in self._spares):
            self._spares.drop()
        return self._spares.take(count)

    def stand_by(self, count: int) -> None:
        self._spares.stand_by(count)

    def preload(self, imports: Imports) -> None:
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
        self._spares.drop()


class SpawnedRank(Interpreter):
    """A rank with an interpreter of its own."""

    started = False

    def send(self, command: Order) -> None:
        self.channel.send(command)

    def receive(self) -> Message | None:
        # The exit is read first: a report sent just before the exit must not be missed.
        exited = self.exited()
        report: Message | None = self.channel.receive()
        return report or exited

    def waitables(self) -> Sequence[Any]:
        return self.channel.waitables()
