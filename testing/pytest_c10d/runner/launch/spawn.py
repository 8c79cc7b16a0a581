"""Each rank is a new interpreter."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..records import Exited, Order, Report
from .base import RankProcess
from .worker import Site, Worker


class SpawnLauncher:
    def __init__(self, site: Site, env: Mapping[str, str]) -> None:
        self._site = site
        self._env = env

    def start(self, count: int) -> list[RankProcess]:
        return [SpawnedRank(Worker(self._site, "rank", self._env)) for _ in range(count)]

    def learn(self, modules: Sequence[str]) -> None:
        """A spawned rank imports for itself."""

    def finish(self, seconds: float) -> None:
        """Each rank ends its own session."""

    def close(self) -> None:
        """Nothing is held besides the ranks."""


class SpawnedRank:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.files = worker.files
        self.started = False

    def send(self, command: Order) -> None:
        self._worker.channel.send(command)

    def receive(self) -> Report | Exited | None:
        # The exit is read first: a report sent just before the exit must not be missed.
        exited = self._worker.exited()
        report: Report | None = self._worker.channel.receive()
        return report or exited

    def waitables(self) -> Sequence[Any]:
        return self._worker.channel.waitables()

    def kill(self) -> None:
        self._worker.kill()

    def close(self) -> None:
        self._worker.close()
