from collections.abc import Mapping, Sequence
from typing import Any

from ..protocol.orders import Order
from ..protocol.reports import Heard, Imports
from .base import RankProcess
from .interpreter import Interpreter
from .workspace import Workspace


class SpawnLauncher:
    """Each rank is a new interpreter."""

    def __init__(self, workspace: Workspace, env: Mapping[str, str]) -> None:
        self._workspace = workspace
        self._env = env

    def start(self, count: int) -> list[RankProcess]:
        return [SpawnedRank(self._workspace, "rank", self._env) for _ in range(count)]

    def learn(self, imports: Imports) -> None:
        """A spawned rank imports for itself."""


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
