"""The controller's handles on a fork server, and on the ranks that are forked from it."""

import multiprocessing
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import StartError
from ..marks.options import Settings
from ..protocol.orders import Environment, Order, Seat
from ..protocol.reports import Exited, Message
from ..protocol.server import Kill, Load, Ready, Reaped
from .base import Channel, wait_until
from .files import RankFiles
from .process import Interpreter
from .workspace import Workspace

_REAP_SECONDS = 10


class Server:
    """A fork server: a process that forks ranks.

    The server has imported torch and pytest, and none of the user's code.
    """

    def __init__(
        self, workspace: Workspace, number: int, env: Environment, settings: Settings
    ) -> None:
        seed = workspace.load_seed(number)
        self._workspace = workspace
        self._interpreter = Interpreter(workspace, "server", seed, env)
        path = workspace.invocation.sys_path
        self._interpreter.send(Load(settings.preload, path, seed, settings.diagnose))
        self._ready: Ready | None = None
        self._lost: Exited | None = None
        self.ranks: dict[str, Exited | None] = {}
        """The exit of each rank that is not yet closed, by its stem. A running rank has None."""
        self._lock = threading.RLock()
        """Guards the channel, since other threads watch the ranks that run in the background."""

    def is_lost(self) -> bool:
        """Tells whether the server has ended. Until it is ready, only a known loss counts."""
        return bool(self._listen() if self._ready else self._lost)

    def is_loading(self) -> bool:
        """Tells whether the server is alive and has not yet said that it is ready."""
        return not (self._listen() or self._ready)

    def wait_until_ready(self) -> Ready:
        """Waits until the server has loaded. Raises `StartError` if it dies or takes too long."""
        seconds = self._workspace.start_timeout
        if not wait_until(lambda: not self.is_loading(), seconds, self.waitables):
            self._lose(f"was not ready after {seconds:g} s (--c10d-start-timeout)")
        if self._ready is None:
            raise StartError(self._lost and self._lost.note)
        return self._ready

    def fork(self, seat: Seat) -> "ForkedRank":
        """Asks the server to fork a rank for this seat, and returns the rank without waiting."""
        stem = self._workspace.new_path("rank")
        ours, theirs = multiprocessing.Pipe()
        with theirs, self._lock:
            self.ranks[str(stem)] = None
            self._interpreter.send(self._workspace.invocation_for(seat, stem))
            self._send_descriptor(theirs.fileno())
        return ForkedRank(self, Channel(ours), RankFiles(stem))

    def kill(self, stem: Path) -> None:
        """Asks the server to kill the rank whose files have this stem."""
        with self._lock:
            self._interpreter.send(Kill(str(stem)))

    def exit_of(self, stem: Path) -> Exited | None:
        """Returns how the rank with this stem ended or was lost, or None while it runs."""
        lost = self._listen()
        return self.ranks.get(str(stem)) or lost

    def waitables(self) -> list[Any]:
        return self._interpreter.channel.waitables()

    def close(self) -> None:
        self._interpreter.close()
        self._lost = self._lost or Exited(None, "its server was stopped")

    def _send_descriptor(self, descriptor: int) -> None:
        try:
            control = self._interpreter.channel.connection.fileno()
            with socket.fromfd(control, socket.AF_UNIX, socket.SOCK_STREAM) as carrier:
                socket.send_fds(carrier, [b"\0"], [descriptor])
        except OSError:
            self._listen()

    def _listen(self) -> Exited | None:
        """Reads the server's messages, and returns how the server ended, or None while it runs."""
        with self._lock:
            while message := self._interpreter.channel.receive():
                if isinstance(message, Reaped):
                    self.ranks[message.stem] = Exited(message.status)
                else:
                    self._ready = message
            is_open = self._interpreter.channel.is_open
            if self._lost is None and (not is_open or self._interpreter.exited()):
                self._lose(None)
        return self._lost

    def _lose(self, how: str | None) -> None:
        """Ends the server, and records why it was lost: `how`, or else the server's own exit."""
        if how is None:
            wait_until(self._interpreter.exited, _REAP_SECONDS)
        exited = self._interpreter.close()
        assert exited is not None
        note = f"the server that ranks are forked from {how or exited.describe()}"
        output = self._interpreter.files.output()
        self._lost = Exited(None, f"{note}. Its output:\n{output or '(none)'}")


class ForkedRank:
    """A rank that is a child of a fork server."""

    def __init__(self, server: Server, channel: Channel, files: RankFiles) -> None:
        self._server = server
        self._channel = channel
        self.files = files
        self._exited: Exited | None = None
        self.started = False

    def is_alive(self) -> bool:
        self._exited = self._exited or self._server.exit_of(self.files.stem)
        return self._exited is None

    def send(self, order: Order) -> None:
        self._channel.send(order)

    def receive(self) -> Message | None:
        report: Message | None = self._channel.receive()
        if report:
            return report
        if self.is_alive():
            return None
        # The channel is read again, so that a report sent just before the exit is not missed.
        report = self._channel.receive()
        return report or self._exited

    def waitables(self) -> Sequence[Any]:
        return [*self._channel.waitables(), *self._server.waitables()]

    def kill(self) -> None:
        if self.is_alive():
            self._server.kill(self.files.stem)

    def close(self) -> None:
        self.kill()
        if not wait_until(lambda: not self.is_alive(), _REAP_SECONDS, self._server.waitables):
            self._server.close()
        self._server.ranks.pop(str(self.files.stem), None)
        self._channel.close()
