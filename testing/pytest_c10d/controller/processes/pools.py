"""Gives a test its ranks: either ranks that were kept from earlier tests, or new ones."""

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
"""A backend and a world size."""


@dataclass(eq=False)
class Pool:
    """A set of ranks that were started alike. A test takes as many of them as it needs."""

    ranks: list[RankProcess]
    start: tuple[object, ...] = ()
    """The settings that all tests of the pool must share, since a process cannot undo them."""
    group: World | None = None
    """The backend and size of the default group that the pool's first ranks still have, if any."""
    fixtures_are_for: World | None = None
    """The world in which the pool's fixtures of a wider scope were set up, if it has any."""
    last_tests: dict[int, str] = field(default_factory=dict)
    """The id of the last test that each rank ran."""
    ended: int = 0
    """How many of the first ranks have ended, with a test that did not need the whole pool."""


class Pools:
    """The owner of all the run's rank processes."""

    def __init__(self, local: LocalLauncher, console: Console, early: EarlyVariables) -> None:
        self._local = local
        self.console = console
        self.early_variables = early
        self.selection = Selection(None)
        """The tests that kept ranks collect."""
        self.launches = Launches()
        self._kept: list[Pool] = []
        """The pools that may serve another test, with the most recently used pool last."""
        self._remains: list[Pool] = []
        """The pools that will serve no other test, and whose ranks have yet to be retired."""
        self._slow_imports: collections.Counter[str] = collections.Counter()
        self.leaving: list[RankProcess] = []
        """The processes that nobody needs any more, and that `reap` will end."""
        self.leader: Leader | None = None
        """The connection to the other launched processes, under torchrun."""
        self.notes = local.notes
        """The lines for the summary that no report has carried yet."""
        self.problems: list[str] = []
        """The errors from outside any test that have not failed the run yet."""
        self.is_patient = True
        """Whether ranks get time to end by themselves. A second Ctrl-C makes it False."""

    @property
    def workspace(self) -> Workspace:
        return self._local.workspace

    def start_afresh(self) -> None:
        """Makes the removed temp folder again, and ends all processes, whose files are gone."""
        self.notes.append(f"the temp folder {self.workspace.folder} was removed, and made again")
        self.workspace.make_folders()
        self.close()

    def start(self, seats: Sequence[Seat], first: int = 0) -> list[RankProcess]:
        """Begins to start the ranks of a world, from the rank `first` on."""
        if not self.leader:
            return self._local.start(seats[first:])
        # Remote ranks go first, so that their servers start while this process waits for its own.
        others = range(max(first, 1), len(seats))
        remote = [self.leader.start_remote(len(seats), rank, seats[rank]) for rank in others]
        return [*self._local.start(seats[first:1]), *remote]

    def take_kept(
        self, start: tuple[object, ...], group: World | None, fixtures: World | None
    ) -> Pool:
        """Returns a kept pool that fits a test, or a new and empty pool.

        `start` must equal the pool's. `group` is the world whose default group the test keeps, if
        it keeps one. `fixtures` is the test's world, if the test has fixtures of a wider scope.

        Such fixtures may have made calls or noted the world's size, so they cannot serve another
        world. They may also hold on to a kept group, so that group must stay too.
        """

        def fits(pool: Pool) -> bool:
            is_free = fixtures in (None, pool.fixtures_are_for) and pool.group in (None, group)
            return pool.start == start and (is_free or pool.fixtures_are_for is None)

        pool = next(filter(fits, reversed(self._kept)), None) or Pool([], start)
        pool.fixtures_are_for = pool.fixtures_are_for or fixtures
        self._kept = [*(one for one in self._kept if one is not pool), pool]
        return pool

    def note_slow_imports(self, modules: Collection[str]) -> None:
        """Counts the modules that one launch was slow to import, and suggests preloading them.

        The suggestion comes at a module's second launch, since preloading pays only from then on.
        """
        self._slow_imports.update(modules)
        self.notes += (
            f"fresh ranks are slow to import {name}. To import it once, add "
            f"`c10d_preload = {name}` to the ini file"
            for name in sorted(modules)
            if self._slow_imports[name] == 2
        )

    def take_pools(self, *, everything: bool) -> list[Pool]:
        """Removes and returns the pools that are due to be retired, or with `everything` all.

        A pool is due if it was set aside, if one of its ranks has died or sent a message between
        tests, or if there are too many pools and it is the least recently used.
        """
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
        """Sets aside the pools that were started only for this backend, to be retired."""
        self._remains += (pool for pool in self._kept if backend in pool.start)
        self._kept = [pool for pool in self._kept if pool not in self._remains]

    def dismiss(self, pool: Pool, count: int) -> None:
        """Marks a pool's first `count` ranks as leaving, and sets the rest aside to be retired."""
        self._kept = [one for one in self._kept if one is not pool]
        self.leaving += pool.ranks[pool.ended : count]
        if len(pool.ranks) > count:
            self._remains.append(dataclasses.replace(pool, ended=count))

    def reap(self) -> None:
        """Makes sure that dismissed ranks are gone, with whatever they held."""
        leaving = self.leaving
        self.leaving = []
        for rank in leaving:
            rank.kill()
        for rank in leaving:
            rank.close()
            rank.files.discard()

    def close(self) -> None:
        """Ends all ranks and fork servers at once, with no teardown."""
        for pool in self.take_pools(everything=True):
            self.dismiss(pool, len(pool.ranks))
        self._local.close()
        self.reap()
