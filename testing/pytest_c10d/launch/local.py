"""Chooses the launcher for ranks on this machine."""

import functools
from collections.abc import Callable, Collection, Mapping

from ..marks.options import Settings
from ..protocol.orders import BareSession, Startup
from .base import Launcher
from .fork import ForkLauncher
from .spawn import SpawnLauncher
from .workspace import Workspace

_MOST_LAUNCHERS = 3
_FINISH_SECONDS = 60
_READ_AT_IMPORT = ("TORCH", "PYTORCH", "OMP_", "MKL_", "OPENBLAS_", "LD_", "DYLD_", "PYTHON")
_READ_LATER = ("TORCH_NCCL_", "TORCH_GLOO_", "TORCH_DISTRIBUTED_DEBUG", "TORCH_DIST_INIT_")


class LocalLaunchers:
    """One launcher for each way in which the tests need their processes started."""

    def __init__(self, settings: Settings, make_workspace: Callable[[], Workspace]) -> None:
        self._insists_on_fork = settings.start == "fork"
        self._make_workspace = make_workspace
        self._launchers: dict[Startup, ForkLauncher | SpawnLauncher] = {}
        self.start = settings.initial_start[0]
        self.notes: list[str] = []
        self.problems: list[str] = []

    @functools.cached_property
    def workspace(self) -> Workspace:
        return self._make_workspace()

    def launcher(self, startup: Startup, in_use: Collection[Startup]) -> Launcher:
        launcher = self.warm_up(startup, in_use)
        if isinstance(launcher, ForkLauncher) and (hazard := launcher.hazard()):
            if self._insists_on_fork:
                self.notes.append(f"ranks were forked as asked, which may hang them: {hazard}")
                return launcher
            self.notes.append(f"ranks were started by spawn, since fork is unsafe: {hazard}")
            self.start = "spawn"
            self._end(startup, _FINISH_SECONDS)
            return self.warm_up(startup, in_use)
        return launcher

    def startup_for(self, variables: Mapping[str, str], session: BareSession | None) -> Startup:
        """Some variables must be set before the interpreter starts, and not after a fork."""
        early = (name for name in sorted(variables) if name.startswith(_READ_AT_IMPORT))
        needed = tuple(
            (name, variables[name]) for name in early if not name.startswith(_READ_LATER)
        )
        launcher = self._launchers.get(Startup(needed, session))
        is_read = isinstance(launcher, ForkLauncher) and launcher.variables_read & variables.keys()
        return Startup(needed, session, preloads_packages=not is_read)

    def finish(self, seconds: float) -> None:
        """Give each template or spare so long to end its session, or with 0 end it at once."""
        for startup in list(self._launchers):
            self._end(startup, seconds)

    def _end(self, startup: Startup, seconds: float) -> None:
        launcher = self._launchers[startup]
        if seconds and (problem := launcher.finish(seconds)):
            self.problems.append(problem)
        launcher.close()
        del self._launchers[startup]

    def warm_up(self, startup: Startup, in_use: Collection[Startup]) -> Launcher:
        if startup not in self._launchers:
            idle = [key for key in self._launchers if key not in (Startup(), *in_use)]
            if idle and len(self._launchers) >= _MOST_LAUNCHERS:
                self._end(idle[0], _FINISH_SECONDS)
            self._launchers[startup] = (
                ForkLauncher(self.workspace, startup, self.notes)
                if self.start == "fork"
                else SpawnLauncher(self.workspace, startup)
            )
        return self._launchers[startup]
