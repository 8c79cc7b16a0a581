"""The run's rank processes: which are new for a test, and which are kept between tests."""

from dataclasses import dataclass

from ..marker import Case
from ..options import Isolation, Settings
from .cluster.leader import Leader
from .launch.base import Environment, Launcher, RankProcess
from .launch.local import LocalLaunchers, read_at_import
from .launch.worker import Site
from .seating import Seating, seat

_MOST_POOLS = 4


@dataclass
class Crew:
    """The processes that run one test."""

    ranks: list[RankProcess]
    isolation: Isolation
    launcher: Launcher
    started_with: Environment
    pool: object = None


class Fleet:
    def __init__(self, settings: Settings, local: LocalLaunchers, leader: Leader | None) -> None:
        self._settings = settings
        self._local = local
        self._pools: dict[object, Crew] = {}
        self._leaving: list[RankProcess] = []
        self.leader = leader
        """Under torchrun, the way to the other launched processes."""
        self.notes = local.notes
        """What the summary should say, and has not been told yet."""

    @property
    def site(self) -> Site:
        return self._local.site

    def warm_up(self) -> None:
        """Start the template now, so that it collects while the controller does."""
        self._local.warm_up()
        if self.leader:
            self.leader.warm_up()

    def seat(self, case: Case, gated_gpus: int) -> Seating:
        if self.leader:
            return Seating(self.leader.cluster.local_ranks(case.size))
        return seat(case, gated_gpus, share=self._settings.share_gpu)

    def acquire(self, case: Case, seating: Seating) -> Crew:
        env = read_at_import(case.env)
        launcher = self._local.launcher(env, [pool.started_with for pool in self._pools.values()])
        if self.leader:
            launcher = self.leader.spread(launcher, env)
        default: Isolation = "process" if self._local.start == "fork" else "group"
        isolation = case.isolation or self._settings.isolation or default
        if isolation == "none" and not case.init:
            isolation = "group"
        if isolation == "process":
            return Crew(launcher.start(case.size), isolation, launcher, env)
        # Libraries cache what they read from the environment, and a process keeps its device.
        key: object = (tuple(sorted(case.env.items())), seating.devices)
        if isolation == "none":
            key = (key, case.backend, case.size)
        pool = self._pools.pop(key, None) or Crew([], isolation, launcher, env, key)
        self._pools[key] = pool
        if any(rank.started and rank.receive() for rank in pool.ranks):
            self.notes.append("a kept rank ended between tests, so its pool was replaced")
            self.dismiss(pool)
            return self.acquire(case, seating)
        if len(pool.ranks) < case.size:
            pool.ranks += launcher.start(case.size - len(pool.ranks))
        return Crew(pool.ranks[: case.size], isolation, launcher, env, key)

    def pools(self, *, surplus_only: bool = False) -> list[Crew]:
        """The kept processes, least recently used first."""
        pools = list(self._pools.values())
        return pools[:-_MOST_POOLS] if surplus_only else pools

    def rest_of_pool(self, crew: Crew) -> list[RankProcess]:
        pool = self._pools.get(crew.pool)
        return [rank for rank in pool.ranks if rank not in crew.ranks] if pool else []

    def dismiss(self, crew: Crew) -> None:
        """Be done with a crew, and with the pool that it came from."""
        pool = self._pools.pop(crew.pool, crew)
        self._leaving += pool.ranks

    def reap(self) -> None:
        """Make sure that dismissed ranks are gone, with whatever they held."""
        leaving, self._leaving = self._leaving, []
        for rank in leaving:
            rank.kill()
        for rank in leaving:
            rank.close()
            rank.files.discard()

    def close(self) -> None:
        for pool in self.pools():
            self.dismiss(pool)
        self._local.close()
        self.reap()
