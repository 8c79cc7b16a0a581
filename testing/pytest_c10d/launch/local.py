"""Starts ranks on this machine: by fork where that is safe, and otherwise as new interpreters."""

import functools
from collections.abc import Callable, Sequence

from ..marks.options import Settings
from ..protocol.orders import Environment, Seat
from .base import RankProcess
from .process import Interpreter
from .script import ScriptProcess
from .server import Server
from .workspace import Workspace

_HASH_SEEDS = 8
"""The number of hash seeds. Each needs a server, since a fork cannot change its hash seed."""
_MOST_IDLE_SETS = 3


class LocalLauncher:
    """Starts ranks on this machine, and owns the fork servers.

    Some variables must be set before torch is imported, so each combination of their values has its
    own set of servers.
    """

    def __init__(self, settings: Settings, make_workspace: Callable[[], Workspace]) -> None:
        self._settings = settings
        self._make_workspace = make_workspace
        self._forks = settings.initial_start[0] == "fork"
        self._servers: dict[Environment, dict[int, Server]] = {}
        """The sets of servers, by their variables. The most recently used set comes last."""
        self.notes: list[str] = []

    @functools.cached_property
    def workspace(self) -> Workspace:
        return self._make_workspace()

    def warm_up(self, seats: Sequence[Seat]) -> list[Server]:
        """Begins to start these seats' servers, and returns them. Spawned ranks have no servers."""
        if not self._forks:
            return []
        return [self._server_for(seat) for seat in seats]

    def warm_up_towards(self, size: int) -> None:
        """Begins to start the next server that a later world will need, unless one is loading.

        Starting one server at a time leaves the other cores to the tests that run meanwhile.
        """
        servers = self._servers.get((), {})
        if 0 < len(servers) < size and not any(map(Server.is_loading, servers.values())):
            self.warm_up([Seat(len(servers))])

    def start(self, seats: Sequence[Seat]) -> list[RankProcess]:
        """Begins to start a process for each seat. This waits only for the seats' servers."""
        if all(seat.kind == "script" for seat in seats):
            return [ScriptProcess(self.workspace, "rank") for _ in seats]
        servers = self.warm_up(seats)
        hazards = [server.wait_until_ready().hazard for server in servers]
        hazard = next(filter(None, hazards), None)
        if hazard and self._settings.start == "fork":
            self.notes.append(f"ranks were forked as asked, which may hang them: {hazard}")
        elif hazard:
            self.notes.append(f"ranks were started by spawn, since fork is unsafe: {hazard}")
            self._forks = False
            self._close_idle(spare=0)
        if self._forks:
            return list(map(Server.fork, servers, seats))
        return list(map(self._spawn, seats))

    def close(self) -> None:
        while self._servers:
            for server in self._servers.popitem()[1].values():
                server.close()

    def _spawn(self, seat: Seat) -> RankProcess:
        workspace = self.workspace
        rank = Interpreter(workspace, "rank", workspace.load_seed(seat.number), seat.env)
        rank.send(workspace.invocation_for(seat, rank.files.stem))
        return rank

    def _server_for(self, seat: Seat) -> Server:
        """Returns the seat's fork server, and starts it if it is missing or lost."""
        workspace = self.workspace
        env = tuple(pair for pair in seat.early if workspace.env.get(pair[0]) != pair[1])
        # Taking the set out and putting it back makes it the most recently used.
        servers = self._servers.pop(env, {})
        self._servers[env] = servers
        number = seat.number % _HASH_SEEDS
        if number not in servers or servers[number].is_lost():
            self._close_idle(spare=_MOST_IDLE_SETS)
            servers[number] = Server(workspace, number, env, self._settings)
        return servers[number]

    def _close_idle(self, *, spare: int) -> None:
        """Ends the sets of servers that have no ranks, except the `spare` most recently used."""
        for env in list(reversed(self._servers))[spare:]:
            if not any(server.ranks for server in self._servers[env].values()):
                for server in self._servers.pop(env).values():
                    server.close()
