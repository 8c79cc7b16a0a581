"""The controller's handles on a template, and on the ranks that are forked from it."""

import multiprocessing
import socket
import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ..errors import StartError
from ..protocol.orders import Order, Seat, Startup
from ..protocol.reports import Exited, Message
from ..protocol.template import Finish, Fork, Import, Kill, Reaped, TemplateReady
from .base import Channel, wait_until
from .files import RankFiles
from .interpreter import Interpreter
from .workspace import Workspace

REAP_SECONDS = 10


class Template:
    """A process that has collected the tests, runs none, and forks ranks."""

    def __init__(self, workspace: Workspace, startup: Startup, seat: Seat) -> None:
        self._interpreter = Interpreter(workspace, "template", startup, seat)
        self._start_timeout = workspace.start_timeout
        self._ready: TemplateReady | None = None
        self._lost: Exited | None = None
        self._reaped: dict[str, Exited] = {}
        self._turn = threading.RLock()
        """Ranks that run in the background are watched from other threads."""
        self.offered: set[str] = set()
        """The modules that it has been asked to import."""
        self.begin_importing(())

    @property
    def is_ready(self) -> bool:
        return self._ready is not None and self._lost is None

    def has_failed(self) -> bool:
        """Whether the template has ended, and so must be started again."""
        return bool(self._listen() if self._ready else self._lost)

    def wait_until_ready(self) -> TemplateReady:
        if not wait_until(
            lambda: self._listen() or self._ready, self._start_timeout, self.waitables
        ):
            self._lose(f"was not ready after {self._start_timeout:g} s (--c10d-start-timeout)")
        if self._ready is None:
            raise StartError(self._lost and self._lost.note)
        return self._ready

    def begin_importing(self, modules: Sequence[str], varying: Collection[str] = ()) -> None:
        self._ready = None
        self.offered.update(modules)
        self._interpreter.channel.send(Import(tuple(modules), frozenset(varying)))

    def fork(self, stem: Path) -> "ForkedRank":
        ours, theirs = multiprocessing.Pipe()
        with theirs, self._turn:
            self._interpreter.channel.send(Fork(str(stem)))
            self._send_descriptor(theirs.fileno())
        return ForkedRank(self, Channel(ours), RankFiles(stem))

    def kill(self, stem: Path) -> None:
        with self._turn:
            self._interpreter.channel.send(Kill(str(stem)))

    def exit_of(self, stem: Path) -> Exited | None:
        lost = self._listen()
        return self._reaped.get(str(stem)) or lost

    def forget(self, stem: Path) -> None:
        self._reaped.pop(str(stem), None)

    def waitables(self) -> list[Any]:
        return self._interpreter.channel.waitables()

    def begin_finishing(self) -> None:
        """Have it end its pytest session, which ends its ranks too."""
        self._interpreter.channel.send(Finish())

    def wait_until_finished(self, seconds: float) -> str | None:
        """Gives what went wrong, if anything did."""
        if not wait_until(self._listen, seconds, self.waitables):
            self._lose(f"did not end its session within {seconds:g} s")
        assert self._lost is not None
        return None if self._interpreter.exited() == Exited(0) else self._lost.note

    def close(self) -> None:
        self._interpreter.close()
        self._lost = self._lost or Exited(None, "its template was stopped")

    def _send_descriptor(self, descriptor: int) -> None:
        try:
            control = self._interpreter.channel.connection.fileno()
            with socket.fromfd(control, socket.AF_UNIX, socket.SOCK_STREAM) as carrier:
                socket.send_fds(carrier, [b"\0"], [descriptor])
        except OSError:
            self._listen()

    def _listen(self) -> Exited | None:
        """Gives how it has ended, if it has."""
        with self._turn:
            while message := self._interpreter.channel.receive():
                if isinstance(message, Reaped):
                    self._reaped[message.stem] = Exited(message.status)
                else:
                    self._ready = message
            is_open = self._interpreter.channel.is_open
            if self._lost is None and (not is_open or self._interpreter.exited()):
                self._lose(None)
        return self._lost

    def _lose(self, how: str | None) -> None:
        if how is None:
            wait_until(self._interpreter.exited, REAP_SECONDS)
        exited = self._interpreter.close()
        note = f"the template that ranks are forked from {how or exited.describe()}"
        output = self._interpreter.output()
        self._lost = Exited(None, f"{note}. Its output:\n{output or '(none)'}")


class ForkedRank:
    """A rank that is a child of the template."""

    def __init__(self, template: Template, channel: Channel, files: RankFiles) -> None:
        self._template, self._channel, self.files = template, channel, files
        self._exited: Exited | None = None
        self.started = False

    def is_alive(self) -> bool:
        self._exited = self._exited or self._template.exit_of(self.files.stem)
        return self._exited is None

    def send(self, command: Order) -> None:
        self._channel.send(command)

    def receive(self) -> Message | None:
        report: Message | None = self._channel.receive()
        # Once more, since a report that was sent just before the exit must not be missed.
        return report or (None if self.is_alive() else self._channel.receive() or self._exited)

    def waitables(self) -> Sequence[Any]:
        return [*self._channel.waitables(), *self._template.waitables()]

    def kill(self) -> None:
        if self.is_alive():
            self._template.kill(self.files.stem)

    def close(self) -> None:
        self.kill()
        if not wait_until(lambda: not self.is_alive(), REAP_SECONDS, self._template.waitables):
            self._template.close()
        self._template.forget(self.files.stem)
        self._channel.close()
