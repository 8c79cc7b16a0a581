"""Which ranks a test gets: those that were kept from earlier tests, or new ones."""

import collections
import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ...backends.backend import Backend
from ...launch.base import RankProcess
from ...launch.local import LocalLauncher
from ...launch.torchrun.leader import Leader
from ...launch.workspace import Workspace
from ...protocol.orders import Seat, Selection
from ..telling.console import Console
from .jobs import EarlyVariables
from .launches import Launches

_MOST_POOLS = 4


World = tuple[Backend, int]


@dataclass(eq=False)
class Pool:
    """Ranks that were started alike. A test takes as many of a kept pool's as it needs."""

    ranks: list[RankProcess]
    start: tuple[object, ...] = ()
    """What a test must share with the pool's earlier ones, since a process cannot undo it."""
    group: World | None = None
    """The default group that its first ranks still have, if they do."""
    fixtures_are_for: World | None = None
    """Where its fixtures of a wider scope were set up, if it has any."""
    last_tests: dict[int, str] = field(default_factory=dict)
    """By rank, the id of the last test that it ran."""
    ended: int = 0
    """How many ranks have gone with a test which did not need the whole pool."""


class Pools:
    """The run's rank processes."""

    def __init__(self, local: LocalLauncher, console: Console, early: EarlyVariables) -> None:
        self._local = local
        self.console = console
        self.early_variables = early
        self.selection = Selection(None)
        """What kept ranks collect."""
        self.launches = Launches()
        self._kept: list[Pool] = []
        """The most recently used is the last."""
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

    def take_kept(
        self, start: tuple[object, ...], group: World | None, fixtures: World | None
    ) -> Pool:
        """Gives the pool for a test that keeps this `group`, and has `fixtures` of a wider scope.

        Such fixtures may have made calls or noted the world's size, so they cannot serve another
        world. They may hold on to a group that is kept, so that must stay too.
        """

        def fits(pool: Pool) -> bool:
            is_free = fixtures in (None, pool.fixtures_are_for) and pool.group in (None, group)
            return pool.start == start and (is_free or pool.fixtures_are_for is None)

        pool = next(filter(fits, reversed(self._kept)), None) or Pool([], start)
        pool.fixtures_are_for = pool.fixtures_are_for or fixtures
        self._kept = [*(one for one in self._kept if one is not pool), pool]
        return pool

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
        taken = self._remains
        self._remains = []
        for pool in self._kept.copy():
            if (
                everything
                or len(self._kept) > _MOST_POOLS
                or any(one.receive() for one in pool.ranks)
            ):
                self._kept.remove(pool)
                taken.append(pool)
        return taken

    def release(self, backend: Backend) -> None:
        """Leaves the ranks that were started for this backend alone to be retired."""
        self._remains += (pool for pool in self._kept if backend in pool.start)
        self._kept = [pool for pool in self._kept if pool not in self._remains]

    def dismiss(self, pool: Pool, count: int) -> None:
        """Is done with a pool's first ranks. The rest are left to be retired."""
        self._kept = [one for one in self._kept if one is not pool]
        self.leaving += pool.ranks[pool.ended : count]
        if len(pool.ranks) > count:
            self._remains.append(dataclasses.replace(pool, ended=count))

    def reap(self) -> None:
        """Makes sure that dismissed ranks are gone, with whatever they held."""
        leaving, self.leaving = self.leaving, []
        for rank in leaving:
            rank.kill()
        for rank in leaving:
            rank.close()
            rank.files.discard()

    def close(self) -> None:
        for pool in self.take_pools(everything=True):
            self.dismiss(pool, len(pool.ranks))
        self._local.close()
        self.reap()
