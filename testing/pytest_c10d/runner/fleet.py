"""The run's rank processes: which are new for a test, and which are kept between tests."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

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
    last_tests: dict[int, str] = field(default_factory=dict)
    """By rank, the id of the last test that it ran."""
    ended: frozenset[int] = frozenset()
    """Ranks that have gone with a test which did not need the whole pool."""


class Fleet:
    def __init__(self, settings: Settings, local: LocalLaunchers) -> None:
        self._settings = settings
        self._local = local
        self._pools: dict[object, Crew] = {}
        self._leaving: list[RankProcess] = []
        self._remains: list[Crew] = []
        self.leader: Leader | None = None
        """Under torchrun, the way to the other launched processes."""
        self.notes = local.notes
        """What the summary should say, and has not been told yet."""
        self.problems = local.problems
        """What went wrong outside any test, and has not failed the run yet."""
        self.patience = 60.0
        """How many seconds a template has to end its session."""

    @property
    def site(self) -> Site:
        return self._local.site

    @property
    def is_in_use(self) -> bool:
        return bool(self._local.is_in_use or self._leaving)

    def has_lost_its_folder(self) -> bool:
        return not self.site.folder.is_dir()

    def start_afresh(self) -> None:
        """With new processes, since the old ones write to files that are gone."""
        self.notes.append(f"the temp folder {self.site.folder} was removed, and made again")
        self.site.make_folders()
        self.close()

    def warm_up(self) -> None:
        """Start the template now, so that it collects while the controller does.

        Only for a front end that is sure to run a ranked test.
        """
        self._local.warm_up((), ())

    def seat(self, case: Case, gated_gpus: int, test: str, say: Callable[[str], None]) -> Seating:
        if self.leader:
            return Seating(self.leader.cluster.local_ranks(case.size))
        return seat(case, gated_gpus, share=self._settings.share_gpu, test=test, say=say)

    def acquire(self, case: Case, seating: Seating) -> Crew:
        env = read_at_import(case.env)
        if self.leader:
            # So that their templates start while this one's does.
            self.leader.warm_up(env)
        launcher = self._local.launcher(env, [pool.started_with for pool in self._pools.values()])
        if self.leader:
            launcher = self.leader.spread(launcher, env)
        default: Isolation = "process" if self._local.start == "fork" else "group"
        isolation = case.isolation or self._settings.isolation or default
        if isolation == "none" and not case.init:
            isolation = "group"
        if isolation == "process":
            return Crew(launcher.start(case.size), isolation, launcher, env)
        # Libraries cache what they read from the environment, a process keeps its device, and
        # nothing undoes a backend's setup.
        key: object = (tuple(sorted(case.env.items())), seating.devices, id(case.backend.setup))
        if isolation == "none":
            key = (key, case.backend, case.size)
        pool = self._pools.pop(key, None) or Crew([], isolation, launcher, env, key)
        self._pools[key] = pool
        if len(pool.ranks) < case.size:
            pool.ranks += launcher.start(case.size - len(pool.ranks))
        return dataclasses.replace(pool, ranks=pool.ranks[: case.size], launcher=launcher)

    def take_pools(self, *, everything: bool) -> list[Crew]:
        """Gives up those that cannot serve again: broken ones, and the least recently used."""
        surplus = list(self._pools)[:-_MOST_POOLS]
        keys = [
            key
            for key, pool in self._pools.items()
            if everything or key in surplus or any(rank.receive() for rank in pool.ranks)
        ]
        taken, self._remains = self._remains, []
        return [*taken, *map(self._pools.pop, keys)]

    def dismiss(self, crew: Crew) -> None:
        """Be done with a crew. The rest of its pool hold fixtures, and have yet to be retired."""
        pool = self._pools.pop(crew.pool, crew)
        self._leaving += (rank for n, rank in enumerate(crew.ranks) if n not in crew.ended)
        if len(pool.ranks) > len(crew.ranks):
            ended = frozenset(range(len(crew.ranks)))
            self._remains.append(dataclasses.replace(pool, pool=None, ended=ended))

    def reap(self) -> None:
        """Make sure that dismissed ranks are gone, with whatever they held."""
        leaving, self._leaving = self._leaving, []
        for rank in leaving:
            rank.kill()
        for rank in leaving:
            rank.close()
            rank.files.discard()

    def close(self) -> None:
        for pool in self.take_pools(everything=True):
            self.dismiss(pool)
        try:
            self._local.finish(self.patience)
            if self.leader:
                self.problems += self.leader.finish(self.patience)
        finally:
            self._local.close()
            self.reap()
