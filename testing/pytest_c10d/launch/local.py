"""Chooses the launcher for ranks on this machine."""

import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping

from ..marks.options import Settings
from ..protocol.alone import ALONE
from ..protocol.orders import UNTAUGHT, Environment
from ..protocol.reports import Imports
from .base import Launcher
from .fork import ForkLauncher
from .spawn import SpawnLauncher
from .workspace import Workspace

_MOST_LAUNCHERS = 3
_FINISH_SECONDS = 60
_READ_AT_IMPORT = ("TORCH", "PYTORCH", "OMP_", "MKL_", "OPENBLAS_", "LD_", "DYLD_", "PYTHON", ALONE)
_READ_LATER = ("TORCH_NCCL_", "TORCH_GLOO_", "TORCH_DISTRIBUTED_DEBUG", "TORCH_DIST_INIT_")


def initial_start(settings: Settings) -> tuple[str, str]:
    """How ranks start, and why, as far as can be known before collecting."""
    if settings.start != "auto":
        return settings.start, "chosen by --c10d-start"
    if sys.platform == "linux":
        return "fork", "safe on Linux, unless collecting starts threads or a GPU"
    return "spawn", "fork is unsafe here" if hasattr(os, "fork") else "this platform has no fork"


def _read_at_import(env: Mapping[str, str]) -> Environment:
    """The variables that must be set before the interpreter starts, not after a fork."""
    return tuple(
        (name, value)
        for name, value in sorted(env.items())
        if name.startswith(_READ_AT_IMPORT) and not name.startswith(_READ_LATER)
    )


class LocalLaunchers:
    """One launcher for each environment that has to be in place from the start."""

    def __init__(self, settings: Settings, make_workspace: Callable[[], Workspace]) -> None:
        self._insists_on_fork = settings.start == "fork"
        self._make_workspace = make_workspace
        self._launchers: dict[Environment, ForkLauncher | SpawnLauncher] = {}
        self.start = initial_start(settings)[0]
        self.notes: list[str] = []
        self.problems: list[str] = []

    @functools.cached_property
    def workspace(self) -> Workspace:
        return self._make_workspace()

    def launcher(self, env: Environment, in_use: Collection[Environment]) -> Launcher:
        launcher = self.warm_up(env, in_use)
        if isinstance(launcher, ForkLauncher) and (hazard := launcher.hazard()):
            if self._insists_on_fork:
                self.notes.append(f"ranks were forked as asked, which may hang them: {hazard}")
                return launcher
            self.notes.append(f"ranks were started by spawn, since fork is unsafe: {hazard}")
            self.start = "spawn"
            self._end(env, _FINISH_SECONDS)
            return self.warm_up(env, in_use)
        return launcher

    def needed_from_the_start(self, env: Mapping[str, str]) -> Environment:
        """Of a test's variables, what picks its launcher."""
        needed = _read_at_import(env)
        launcher = self._launchers.get(needed)
        if isinstance(launcher, ForkLauncher) and not launcher.variables_read.isdisjoint(env):
            return (*needed, (UNTAUGHT, "1"))
        return needed

    def stand_by(self, env: Environment, count: int) -> None:
        if env in self._launchers:
            self._launchers[env].stand_by(count)

    def learn(self, env: Environment, imports: Imports) -> None:
        if env in self._launchers:
            self._launchers[env].learn(imports)

    def finish(self, seconds: float) -> None:
        """Give each template or spare so long to end its session, or with 0 end it at once."""
        for env in list(self._launchers):
            self._end(env, seconds)

    def _end(self, env: Environment, seconds: float) -> None:
        launcher = self._launchers[env]
        if seconds and (problem := launcher.finish(seconds)):
            self.problems.append(problem)
        launcher.close()
        del self._launchers[env]

    def warm_up(self, env: Environment, in_use: Collection[Environment]) -> Launcher:
        if env not in self._launchers:
            idle = [key for key in self._launchers if key and key not in in_use]
            if idle and len(self._launchers) >= _MOST_LAUNCHERS:
                self._end(idle[0], _FINISH_SECONDS)
            self._launchers[env] = (
                ForkLauncher(self.workspace, dict(env), self.notes)
                if self.start == "fork"
                else SpawnLauncher(self.workspace, dict(env))
            )
        return self._launchers[env]
