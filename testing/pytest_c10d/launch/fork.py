"""Each rank is forked from a template: a process that has collected the tests and run none."""

import multiprocessing
import socket
import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ..errors import StartError
from ..protocol.orders import Order, Startup
from ..protocol.reports import Exited, Imports, Message
from ..protocol.template import Finish, Fork, Import, Kill, Reaped, TemplateReady, is_torchs_own
from . import torchrun_env
from .base import Channel, Launcher, RankProcess, wait_until
from .files import RankFiles
from .interpreter import Interpreter
from .workspace import Workspace

_REAP_SECONDS = 10


class ForkLauncher(Launcher):
    """Forks ranks from a template, and restarts that template if it is lost or unsafe to fork."""

    def __init__(self, workspace: Workspace, startup: Startup, notes: list[str]) -> None:
        self._workspace, self._startup, self._notes = workspace, startup, notes
        self._template = Template(workspace, startup)
        super().__init__(lambda: self._template.fork(workspace.new_path("rank")))
        self._offered: set[str] = set()
        self._refused: set[str] = set()
        self._pending: list[str] = []
        self._varying = set(torchrun_env.FOR_EACH_RANK)
        self.variables_read: frozenset[str] = frozenset()
        """The variables that the template's preloaded packages have read."""

    def hazard(self) -> str | None:
        """Why forking the template is unsafe, if it is. Waits until the template is ready."""
        if self._template.has_failed():
            self._restart()
        return self._template.wait_until_ready().hazard

    def start(self, count: int) -> list[RankProcess]:
        was_safe = self.hazard() is None
        if self._pending and was_safe:
            self._import_pending()
        return super().start(count)

    def stand_by(self, count: int) -> None:
        if self._template.is_ready and not self._pending:
            super().stand_by(count)

    def preload(self, imports: Imports) -> None:
        for name in sorted(imports.variables & self.variables_read):
            self._notes.append(
                f"a rank set {name} too late for a package that its template had imported ahead, "
                "and that reads it as it loads. Give it with env= instead"
            )
        new = [
            name
            for name in imports.modules
            if name not in self._offered and name.partition(".")[0] not in self._refused
            if self._startup.preloads_packages or is_torchs_own(name)
        ]
        self._offered.update(new)
        self._pending += new
        self._varying |= imports.variables

    def finish(self, seconds: float) -> str | None:
        return self._template.finish(seconds)

    def close(self) -> None:
        self._template.close()
        super().close()

    def _import_pending(self) -> None:
        modules, self._pending = self._pending, []
        self._drop_spares()
        try:
            ready = self._template.import_modules(modules, self._varying)
        except StartError:
            ready = None
        if ready and ready.hazard is None:
            self.variables_read |= ready.variables
            if ready.refused:
                self._refused.add(ready.refused)
                # Ranks will name again what came after it.
                self._offered.difference_update(modules)
            return
        # They spoiled the template, though not its trial copy. Ranks import them for themselves.
        self._refused.update(name.partition(".")[0] for name in modules)
        # A hook that fails here fails again for the last template, which is reported.
        self.finish(_REAP_SECONDS)
        self._restart()
        self._template.wait_until_ready()

    def _restart(self) -> None:
        self.close()
        self._offered, self._pending, self.variables_read = set(), [], frozenset()
        self._template = Template(self._workspace, self._startup)


class Template:
    """The controller's handle on a template's process."""

    def __init__(self, workspace: Workspace, startup: Startup) -> None:
        self._interpreter = Interpreter(workspace, "template", startup)
        self._start_timeout = workspace.start_timeout
        self._ready: TemplateReady | None = None
        self._lost: Exited | None = None
        self._reaped: dict[Path, Exited] = {}
        self._asked = False
        self._turn = threading.RLock()
        """Ranks that run in the background are watched from other threads."""

    @property
    def is_ready(self) -> bool:
        return self._ready is not None and self._lost is None

    def has_failed(self) -> bool:
        """Whether the template has ended, and so must be started again."""
        return bool(self._listen() if self._ready else self._lost)

    def wait_until_ready(self) -> TemplateReady:
        if not self._asked:
            # Only now does it import torch: it may have been started on a guess.
            return self.import_modules(())
        if not wait_until(
            lambda: self._listen() or self._ready, self._start_timeout, self.waitables
        ):
            self._lose(f"was not ready after {self._start_timeout:g} s (--c10d-start-timeout)")
        if self._ready is None:
            raise StartError(self._lost and self._lost.note)
        return self._ready

    def import_modules(
        self, modules: Sequence[str], varying: Collection[str] = ()
    ) -> TemplateReady:
        self._ready, self._asked = None, True
        self._interpreter.channel.send(Import(tuple(modules), frozenset(varying)))
        return self.wait_until_ready()

    def fork(self, stem: Path) -> "ForkedRank":
        ours, theirs = multiprocessing.Pipe()
        with theirs, self._turn:
            self._interpreter.channel.send(Fork(stem))
            self._send_descriptor(theirs.fileno())
        return ForkedRank(self, Channel(ours), RankFiles(stem))

    def kill(self, stem: Path) -> None:
        with self._turn:
            self._interpreter.channel.send(Kill(stem))

    def exit_of(self, stem: Path) -> Exited | None:
        lost = self._listen()
        return self._reaped.get(stem) or lost

    def forget(self, stem: Path) -> None:
        self._reaped.pop(stem, None)

    def waitables(self) -> list[Any]:
        return self._interpreter.channel.waitables()

    def finish(self, seconds: float) -> str | None:
        """Have it end its pytest session, which ends its ranks too."""
        if self.has_failed():
            return None
        self._interpreter.channel.send(Finish())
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
            wait_until(self._interpreter.exited, _REAP_SECONDS)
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
        # The exit is read first: a report sent just before it must not be missed.
        self.is_alive()
        report: Message | None = self._channel.receive()
        return report or self._exited

    def waitables(self) -> Sequence[Any]:
        return [*self._channel.waitables(), *self._template.waitables()]

    def kill(self) -> None:
        if self.is_alive():
            self._template.kill(self.files.stem)

    def close(self) -> None:
        self.kill()
        if not wait_until(lambda: not self.is_alive(), _REAP_SECONDS, self._template.waitables):
            self._template.close()
        self._template.forget(self.files.stem)
        self._channel.close()
