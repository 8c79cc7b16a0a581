import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..backends.backend import Backend
from ..launch.base import Launcher, RankProcess, wait_for
from ..launch.local import LocalLaunchers
from ..launch.torchrun.leader import Leader, TorchrunLauncher
from ..launch.workspace import Workspace
from ..marks.marker import Case
from ..marks.options import Settings
from ..protocol.orders import Isolation, MeetEarly, Seat, Startup
from ..protocol.reports import Exited
from .console import Console
from .jobs import Jobs
from .launches import Launches

_MOST_POOLS = 4
_SECONDS_TO_END = 0.05


@dataclass
class Pool:
    """Ranks that were started alike. A test takes as many of a kept pool's as it needs."""

    ranks: list[RankProcess]
    isolation: Isolation
    launcher: Launcher
    started_with: Startup
    seats: Sequence[Seat] = ()
    key: object = None
    """What a test must share with it to use it. None if it serves one test only."""
    last_tests: dict[int, str] = field(default_factory=dict)
    """By rank, the id of the last test that it ran."""
    ended: frozenset[int] = frozenset()
    """Ranks that have gone with a test which did not need the whole pool."""
    has_group: bool = False


class _Early(NamedTuple):
    """Spares that have made the group of the test which is expected next."""

    jobs: Jobs
    launcher: Launcher
    ranks: Sequence[RankProcess]


class Pools:
    """The run's rank processes: which are new for a test, and which are kept between tests."""

    def __init__(self, settings: Settings, local: LocalLaunchers, console: Console) -> None:
        self._settings = settings
        self._local = local
        self.console, self.launches = console, Launches()
        self._kept: dict[object, Pool] = {}
        self._leaving: list[RankProcess] = []
        self._remains: list[Pool] = []
        self._early: _Early | None = None
        self._replaced: set[object] = set()
        """The keys of the kept pools whose ranks had to be replaced."""
        self.leader: Leader | None = None
        """Under torchrun, the way to the other launched processes."""
        self.notes = local.notes
        """What the summary should say, and has not been told yet."""
        self.problems = local.problems
        """What went wrong outside any test, and has not failed the run yet."""
        self.patience = 60.0
        """How many seconds a template has to end its session."""

    @property
    def workspace(self) -> Workspace:
        return self._local.workspace

    def start_afresh(self) -> None:
        """With new processes, since the old ones write to files that are gone."""
        self.notes.append(f"the temp folder {self.workspace.folder} was removed, and made again")
        self.workspace.make_folders()
        self.close()

    def acquire(self, case: Case, jobs: Jobs) -> Pool:
        seats, (startup, launcher) = jobs.seats, self._launcher_for(jobs)
        isolation, early, self._early = self._isolation(case), self._early, None
        if early and not (
            isolation == "process" and early.launcher is launcher and jobs.is_like(early.jobs)
        ):
            early.launcher.drop_spares()
        if isolation == "process":
            ranks = launcher.start(seats)
            if early and ranks == early.ranks:
                jobs.folder = early.jobs.folder
            return Pool(ranks, isolation, launcher, startup, seats)
        # Libraries cache what they read from the environment, a process keeps its device, and
        # nothing undoes a backend's setup.
        variables = frozenset(jobs.variables.items())
        key: object = (variables, jobs.placement.devices, id(case.backend.setup), startup.session)
        if case.torchrun_env:
            key = (key, case.size, case.nodes)
        if isolation == "none":
            key = (key, case.backend, case.size)
        pool = self._kept.pop(key, None) or Pool([], isolation, launcher, startup, key=key)
        self._kept[key] = pool
        if len(pool.ranks) < case.size:
            pool.ranks += launcher.start(seats[len(pool.ranks) :])
        ranks = pool.ranks[: case.size]
        return dataclasses.replace(pool, ranks=ranks, launcher=launcher, seats=seats)

    def _isolation(self, case: Case) -> Isolation:
        # Libraries remember for good what a launcher has told them.
        is_fresh = self._local.start == "fork" or case.torchrun_env
        default: Isolation = "process" if is_fresh else "group"
        isolation = case.isolation or self._settings.isolation or default
        return "group" if isolation == "none" and not case.init else isolation

    def _launcher_for(self, jobs: Jobs) -> tuple[Startup, Launcher]:
        in_use, tried = [pool.started_with for pool in self._kept.values()], None
        asked = (jobs.variables, jobs.launched_names, jobs.body.session)
        while (startup := self._local.startup_for(*asked)) != tried:
            if self.leader:
                # So that their templates start while this one's does.
                self.leader.prepare(startup)
            launcher, tried = self._local.launcher(startup, jobs.seats, in_use), startup
        if self.leader:
            return startup, TorchrunLauncher(self.leader, launcher, startup)
        return startup, launcher

    def stand_by(self, pool: Pool) -> None:
        """Have spare ranks ready. Spawned ones are slow, so only if ranks were replaced before."""
        if not pool.started_with.spawns or pool.key in self._replaced:
            # Those that have met early are taken, so the test after theirs needs more.
            pool.launcher.stand_by([*self._early.jobs.seats] * 2 if self._early else pool.seats)

    def meet_early(self, pool: Pool, case: Case, jobs: Jobs) -> None:
        """Has spares make the next test's group, which is mostly waiting, while this one runs."""
        if pool.started_with == Startup() and self._isolation(case) == "process":
            spares = pool.launcher.stand_by(jobs.seats)
            if len(spares) == case.size:
                self._early = _Early(jobs, pool.launcher, spares)
                for number, spare in enumerate(spares):
                    spare.send(MeetEarly(jobs.of(number, 0)))

    def keep_group(self, pool: Pool, has_group: bool) -> None:
        if pool.key in self._kept:
            self._kept[pool.key].has_group = has_group

    def take_pools(self, *, everything: bool) -> list[Pool]:
        """Gives up those that cannot serve again: broken ones, and the least recently used."""
        surplus = list(self._kept)[:-_MOST_POOLS]
        keys = [
            key
            for key, pool in self._kept.items()
            if everything or key in surplus or any(rank.receive() for rank in pool.ranks)
        ]
        taken, self._remains = self._remains, []
        return [*taken, *map(self._kept.pop, keys)]

    def release(self, backend: Backend) -> None:
        done = [key for key in self._kept if isinstance(key, tuple) and backend in key]
        self._remains += map(self._kept.pop, done)

    def dismiss(self, used: Pool) -> None:
        """Be done with a test's ranks. The rest of their pool is left to be retired."""
        if used.key in self._kept:
            self._replaced.add(used.key)
        pool = self._kept.pop(used.key, used)
        self._leaving += (rank for n, rank in enumerate(used.ranks) if n not in used.ended)
        if len(pool.ranks) > len(used.ranks):
            ended = frozenset(range(len(used.ranks)))
            self._remains.append(dataclasses.replace(pool, key=None, ended=ended))

    def reap(self) -> None:
        """Make sure that dismissed ranks are gone, with whatever they held."""
        leaving, self._leaving = self._leaving, []
        # Most are ending by themselves, and a kill searches every process for their children.
        limit = time.monotonic() + _SECONDS_TO_END
        for rank in leaving:
            while not isinstance(rank.receive(), Exited) and time.monotonic() < limit:
                wait_for([rank])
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
            self._local.finish(0)
            self.reap()
