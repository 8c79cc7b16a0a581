"""Chooses the launcher for ranks on this machine."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from ..marks.options import Settings
from ..protocol.orders import BareSession, Seat, Startup
from ..protocol.template import ANY_ENDING, Read, reads_of
from .base import Launcher
from .fork import ForkLauncher
from .spawn import SpawnLauncher
from .workspace import Workspace

Variables = Mapping[str, str | None]

_MOST_IDLE = 2
"""Of the launchers that have variables of their own."""
_FINISH_SECONDS = 60
_READ_AT_IMPORT = ("TORCH", "PYTORCH", "OMP_", "MKL_", "OPENBLAS_", "LD_", "DYLD_", "PYTHON")
_READ_LATER = ("TORCH_NCCL_", "TORCH_GLOO_", "TORCH_DISTRIBUTED_DEBUG", "TORCH_DIST_INIT_")


class LocalLaunchers:
    """One launcher for each way in which the tests need their processes started."""

    def __init__(self, settings: Settings, make_workspace: Callable[[], Workspace]) -> None:
        self._insists_on_fork = settings.start == "fork"
        self._make_workspace = make_workspace
        self._launchers: dict[Startup, ForkLauncher | SpawnLauncher] = {}
        self._read_at_load: dict[BareSession | None, dict[str, Read]] = {}
        """By the kind of session: the variables that collecting it reads, and where."""
        self.start = settings.initial_start[0]
        self.notes: list[str] = []
        self.problems: list[str] = []

    @functools.cached_property
    def workspace(self) -> Workspace:
        return self._make_workspace()

    def startup_for(
        self, variables: Variables, launched: Collection[str], session: BareSession | None
    ) -> Startup:
        """What is read as modules load must be set before the interpreter starts.

        `variables` are the same for all ranks, and `launched` are the names of torchrun's. Only a
        template can tell what is read, so ask again once the one for this answer is ready.
        """
        if self.start == "spawn":
            return Startup(session=session, spawns=True)
        reads = self._read_at_load.get(session, {})
        if name := next(iter(reads_of(launched, reads)), None):
            what = "the whole environment" if name == ANY_ENDING else name
            self.notes.append(
                f"ranks with torchrun's variables were spawned, which is slow, because "
                f"{reads[name].place} reads {what} as it loads. "
                "To fork them, import it inside the test"
            )
            return Startup(session=session, spawns=True)
        present = (
            {**self.workspace.env, **dict(session.environment if session else ())}
            if variables
            else {}
        )
        needed = tuple(
            (name, variables[name])
            for name in sorted(variables)
            if variables[name] != present.get(name) and _is_read_early(name, reads)
        )
        firsts = (reads[name].loaded_before for name in reads_of(dict(needed), reads))
        if session and (ahead := min(filter(None, firsts), key=len, default=None)):
            # A setUp may give each test another value, and a template for each would be slow.
            return self.startup_for(variables, launched, session._replace(only_imports=ahead))
        launcher = self._launchers.get(Startup(needed, session))
        read_ahead = launcher.variables_read if isinstance(launcher, ForkLauncher) else frozenset()
        return Startup(needed, session, not reads_of(variables.keys() - dict(needed), read_ahead))

    def launcher(
        self, startup: Startup, seats: Sequence[Seat], in_use: Collection[Startup]
    ) -> Launcher:
        """Waits until it can start these ranks."""
        launcher = self.warm_up(startup, seats, in_use)
        if not isinstance(launcher, ForkLauncher):
            return launcher
        ready = launcher.wait_until_ready(seats)
        self._read_at_load.setdefault(startup.session, {}).update(ready.read_at_load)
        if ready.hazard and self._insists_on_fork:
            self.notes.append(f"ranks were forked as asked, which may hang them: {ready.hazard}")
        elif ready.hazard:
            self.notes.append(f"ranks were started by spawn, since fork is unsafe: {ready.hazard}")
            self.start = "spawn"
            self._end(startup, _FINISH_SECONDS)
            return self.warm_up(startup, seats, in_use)
        return launcher

    def warm_up(
        self, startup: Startup, seats: Sequence[Seat], in_use: Collection[Startup] = ()
    ) -> Launcher:
        if self.start == "spawn":
            startup = Startup(session=startup.session, spawns=True)
        if startup not in self._launchers:
            idle = [key for key in self._launchers if key.env and key not in in_use]
            if len(idle) >= _MOST_IDLE:
                self._end(idle[0], _FINISH_SECONDS)
            kind = SpawnLauncher if startup.spawns else ForkLauncher
            self._launchers[startup] = kind(self.workspace, startup)
        if isinstance(launcher := self._launchers[startup], ForkLauncher):
            launcher.warm_up(seats)
        return launcher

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


def _is_read_early(name: str, reads: Collection[str]) -> bool:
    by_a_library = name.startswith(_READ_AT_IMPORT) and not name.startswith(_READ_LATER)
    # Those of xdist are set anew in each template.
    return by_a_library or (not name.startswith("PYTEST_") and bool(reads_of([name], reads)))
