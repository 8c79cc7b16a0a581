from collections.abc import Sequence
from typing import Any

from ..protocol.orders import Leave, Order, Startup
from ..protocol.reports import Exited, Message
from .base import Launcher, wait_until
from .interpreter import Interpreter
from .workspace import Workspace


class SpawnLauncher(Launcher):
    """Each rank is a new interpreter."""

    def __init__(self, workspace: Workspace, startup: Startup) -> None:
        super().__init__(lambda seat: SpawnedRank(workspace, "rank", startup, seat))

    def finish(self, seconds: float) -> str | None:
        """Have the spares end their pytest sessions, so that a hook's start gets its finish."""
        spares = [spare for _, spare in self._spares]
        for spare in spares:
            spare.send(Leave(seconds, exit=True, destroy=False, is_failed=False))
        wait_until(lambda: not any(spare.is_alive() for spare in spares), seconds)
        for spare in spares:
            if (exited := spare.exited()) not in (None, Exited(0)):
                return f"a spare rank {exited.describe()}. Its output:\n{spare.output()}"
        return None


class SpawnedRank(Interpreter):
    """A rank with an interpreter of its own."""

    started = False

    def is_alive(self) -> bool:
        return self.exited() is None

    def send(self, command: Order) -> None:
        self.channel.send(command)

    def receive(self) -> Message | None:
        # The exit is read first: a report sent just before the exit must not be missed.
        exited = self.exited()
        report: Message | None = self.channel.receive()
        return report or exited

    def waitables(self) -> Sequence[Any]:
        return self.channel.waitables()
