"""The run's rank processes: which launcher makes them, and which are kept between tests."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..marker import Case
from ..options import Isolation, Settings
from .launch.base import Launcher, RankProcess
from .launch.fork import ForkLauncher
from .launch.spawn import SpawnLauncher
from .launch.worker import Site

_MOST_POOLS = 4
_MOST_LAUNCHERS = 3
_READ_AT_IMPORT = ("TORCH", "PYTORCH", "OMP_", "MKL_", "OPENBLAS_", "LD_", "DYLD_", "PYTHON")
_READ_LATER = ("TORCH_NCCL_", "TORCH_GLOO_", "TORCH_DISTRIBUTED_DEBUG", "TORCH_DIST_INIT_")

Environment = tuple[tuple[str, str], ...]


def initial_start(settings: Settings) -> tuple[str, str]:
    """How ranks start, and why, as far as can be known before collecting."""
    if settings.start != "auto":
        return settings.start, "chosen by --c10d-start"
    if sys.platform == "linux":
        return "fork", "safe on Linux, unless collecting starts threads or a GPU"
    return "spawn", "this platform has no fork" if not hasattr(
        os, "fork"
    ) else "fork is unsafe here"


@dataclass
class Crew:
    """The processes that run one test."""

    ranks: list[RankProcess]
    isolation: Isolation
    launcher: Launcher
    pool: object = None


class Fleet:
    def __init__(self, settings: Settings, make_site: Callable[[], Site]) -> None:
        self._settings = settings
        self._make_site = make_site
        self._start = initial_start(settings)[0]
        self._launchers: dict[Environment, Launcher] = {}
        self._pools: dict[object, Crew] = {}
        self._leaving: list[RankProcess] = []
        self.notes: list[str] = []
        """What the summary should say, and has not been told yet."""

    @functools.cached_property
    def site(self) -> Site:
        return self._make_site()

    def warm_up(self) -> None:
        """Start the template now, so that it collects while the controller does."""
        if self._start == "fork":
            self._launcher(())

    def acquire(self, case: Case) -> Crew:
        launcher = self._safe_launcher(_read_at_import(case.env))
        default: Isolation = "process" if self._start == "fork" else "group"
        isolation = case.isolation or self._settings.isolation or default
        if isolation == "none" and not case.init:
            isolation = "group"
        if isolation == "process":
            return Crew(launcher.start(case.size), isolation, launcher)
        # Libraries cache what they read from the environment, so it is part of a pool's identity.
        key: object = tuple(sorted(case.env.items()))
        if isolation == "none":
            key = (key, case.backend, case.size)
        pool = self._pools.pop(key, None) or Crew([], isolation, launcher, key)
        self._pools[key] = pool
        if any(rank.started and rank.receive() for rank in pool.ranks):
            self.notes.append("a kept rank ended between tests, so its pool was replaced")
            self.dismiss(pool)
            return self.acquire(case)
        if len(pool.ranks) < case.size:
            pool.ranks += launcher.start(case.size - len(pool.ranks))
        return Crew(pool.ranks[: case.size], isolation, launcher, key)

    def pools(self, *, surplus_only: bool = False) -> list[Crew]:
        """The kept processes, least recently used first."""
        pools = list(self._pools.values())
        return pools[: 1 - _MOST_POOLS] if surplus_only else pools

    def rest_of_pool(self, crew: Crew) -> Crew | None:
        pool = self._pools.get(crew.pool)
        rest = [rank for rank in pool.ranks if rank not in crew.ranks] if pool else []
        return Crew(rest, crew.isolation, crew.launcher, crew.pool) if rest else None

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
        while self._launchers:
            self._launchers.popitem()[1].close()
        self.reap()

    def _safe_launcher(self, env: Environment) -> Launcher:
        launcher = self._launcher(env)
        if isinstance(launcher, ForkLauncher) and (hazard := launcher.hazard()):
            if self._settings.start == "fork":
                self.notes.append(f"ranks were forked as asked, which may hang them: {hazard}")
                return launcher
            self.notes.append(f"ranks were started by spawn, since fork is unsafe: {hazard}")
            self._start = "spawn"
            self._launchers.pop(env).close()
            return self._launcher(env)
        return launcher

    def _launcher(self, env: Environment) -> Launcher:
        if env not in self._launchers:
            in_use = [pool.launcher for pool in self._pools.values()]
            idle = [key for key, other in self._launchers.items() if key and other not in in_use]
            if idle and len(self._launchers) >= _MOST_LAUNCHERS:
                self._launchers.pop(idle[0]).close()
            kind = ForkLauncher if self._start == "fork" else SpawnLauncher
            self._launchers[env] = kind(self.site, dict(env))
        return self._launchers[env]


def _read_at_import(env: Mapping[str, str]) -> Environment:
    """The variables that must be set before the interpreter starts, not after a fork."""
    return tuple(
        (name, value)
        for name, value in sorted(env.items())
        if name.startswith(_READ_AT_IMPORT) and not name.startswith(_READ_LATER)
    )
