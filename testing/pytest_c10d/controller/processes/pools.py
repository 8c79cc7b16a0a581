"""Which ranks a test gets: those that were kept from earlier tests, or new ones."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...backends.backend import Backend
from ...launch.base import RankProcess, wait_for
from ...launch.local import LocalLauncher
from ...launch.torchrun.leader import Leader
from ...launch.workspace import Workspace
from ...protocol.orders import Seat
from ...protocol.reports import Exited
from ..telling.console import Console
from .jobs import EarlyVariables
from .launches import Launches

_MOST_POOLS = 4
_SECONDS_TO_END = 0.05


class Fit(NamedTuple):
    """What a test must share with the earlier tests of a pool, to use it."""

    start: object
    """Libraries remember their variables and their device, and nothing undoes a backend's setup."""
    group: tuple[Backend, int] | None = None
    """That of the default group, if the pool keeps it."""


@dataclass
class Pool:
    """Ranks that were started alike. A test takes as many of a kept pool's as it needs."""

    ranks: list[RankProcess]
    key: int | None = None
    """None if it serves one test only."""
    fit: Fit | None = None
    fixtures_are_for: object = None
    """The world in which its fixtures of a wider scope were set up, if there are any."""
    last_tests: dict[int, str] = field(default_factory=dict)
    """By rank, the id of the last test that it ran."""
    ended: frozenset[int] = frozenset()
    """Ranks that have gone with a test which did not need the whole pool."""


class Pools:
    """The run's rank processes."""

    def __init__(self, local: LocalLauncher, console: Console, early: EarlyVariables) -> None:
        self._local = local
        self.console = console
        self.early_variables = early
        self.launches = Launches()
        self._kept: dict[int | None, Pool] = {}
        """The most recently used is the last."""
        self._keys = itertools.count()
        self._remains: list[Pool] = []
        self._slow_imports: collections.Counter[str] = collections.Counter()
        self.leaving: list[RankProcess] = []
        """Those that nobody needs any more, until `reap`."""
        self.leader: Leader | None = None
        """Under torchrun, the way to the other launched processes."""
        self.notes = local.notes
        """What the summary should say, and has not been told yet."""
        self.problems: list[str] = []
        """What went wrong outside any test, and has not failed the run yet."""
        self.is_patient = True
        """False after a second Ctrl-C, when no rank is waited for any more."""

    @property
    def workspace(self) -> Workspace:
        return self._local.workspace

    def start_afresh(self) -> None:
        """Ends all processes, since they write to files that are gone."""
        self.notes.append(f"the temp folder {self.workspace.folder} was removed, and made again")
        self.workspace.make_folders()
        self.close()

    def start(self, seats: Sequence[Seat], first: int = 0) -> list[RankProcess]:
        """Begins to start the ranks of a world, from the rank `first` on."""
        if not self.leader:
            return self._local.start(seats[first:])
        # These first, so that their servers start while this process waits for its own.
        others = range(max(first, 1), len(seats))
        remote = [self.leader.start_remote(len(seats), rank, seats[rank]) for rank in others]
        return [*self._local.start(seats[first:1]), *remote]

    def take_kept(self, seats: Sequence[Seat], fit: Fit, world: object) -> Pool:
        """Gives kept ranks, and starts those that are missing.

        `world` is set for a test with fixtures of a wider scope. Those may have made collective
        calls or noted the world's size, so they cannot serve another world.
        """
        fitting = (
            pool
            for pool in reversed(self._kept.values())
            if pool.fit == fit and (world is None or pool.fixtures_are_for in (None, world))
        )
        pool = next(fitting, None) or Pool([], next(self._keys), fit)
        if len(pool.ranks) < len(seats):
            pool.ranks += self.start(seats, len(pool.ranks))
        pool.fixtures_are_for = pool.fixtures_are_for or world
        self._kept[pool.key] = self._kept.pop(pool.key, pool)
        return dataclasses.replace(pool, ranks=pool.ranks[: len(seats)])

    def note_slow_imports(self, modules: Collection[str]) -> None:
        """Counts those of one launch. Preloading pays only from a module's second launch."""
        self._slow_imports.update(modules)
        self.notes += (
            f"fresh ranks are slow to import {name}. To import it once, add "
            f"`c10d_preload = {name}` to the ini file"
            for name in sorted(modules)
            if self._slow_imports[name] == 2
        )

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
        """Leaves the ranks that keep a group of this backend to be retired."""
        groups = ((key, pool.fit and pool.fit.group) for key, pool in self._kept.items())
        done = [key for key, group in groups if group and group[0] == backend]
        self._remains += map(self._kept.pop, done)

    def dismiss(self, used: Pool) -> None:
        """Is done with a test's ranks. The rest of their pool is left to be retired."""
        pool = self._kept.pop(used.key, used)
        self.leaving += (rank for n, rank in enumerate(used.ranks) if n not in used.ended)
        if len(pool.ranks) > len(used.ranks):
            ended = frozenset(range(len(used.ranks)))
            self._remains.append(dataclasses.replace(pool, key=None, ended=ended))

    def reap(self) -> None:
        """Makes sure that dismissed ranks are gone, with whatever they held."""
        leaving, self.leaving = self.leaving, []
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
        while self._kept or self._remains:
            for pool in self.take_pools(everything=True):
                self.dismiss(pool)
        self._local.close()
        self.reap()
