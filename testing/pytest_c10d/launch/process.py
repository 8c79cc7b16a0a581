"""Processes that start as new interpreters. None of them can outlive the controller."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from .._compat import python_api
from ..protocol.orders import Environment
from ..protocol.reports import Exited, Message
from .base import Channel
from .files import RankFiles
from .workspace import Workspace

if sys.platform == "win32":
    from .windows import ProcessTree
else:
    from .posix import ProcessTree

_BOOT = "from pytest_c10d.rank.startup.boot import main; main()"


class Process:
    """A program whose output goes to files. Ending the program also ends all that it started."""

    started = False
    _tree: ProcessTree | None = None

    def __init__(self, workspace: Workspace, prefix: str) -> None:
        self._workspace = workspace
        self.files = RankFiles(workspace.new_path(prefix))

    def exited(self) -> Exited | None:
        """Returns how the program ended, or None if it is running or was never started."""
        return self._tree.exited() if self._tree else None

    def kill(self) -> None:
        if self._tree:
            self._tree.kill()

    def close(self) -> Exited | None:
        """Kills the program, waits for it, and returns its exit, or None if it never started."""
        self.kill()
        return self._tree.wait() if self._tree else None

    def _start(self, command: Sequence[str], env: Mapping[str, str], **options: Any) -> None:
        with contextlib.ExitStack() as temporary:
            for stream in ("stdout", "stderr"):
                with self._workspace.naming_the_folder():
                    options[stream] = self.files.open(stream)
                temporary.callback(os.close, options[stream])
            self._tree = ProcessTree(command, env, **options)


class Interpreter(Process):
    """A new interpreter that runs a fork server or a spawned rank, and the channel to it."""

    def __init__(
        self, workspace: Workspace, role: Literal["server", "rank"], seed: int, env: Environment
    ) -> None:
        super().__init__(workspace, role)
        ours, theirs = multiprocessing.Pipe()
        self.channel = Channel(ours)  # type: ignore[arg-type, unused-ignore]
        python = [sys.executable, "-u", *python_api.interpreter_flags()]
        with theirs:
            self._start(
                [*python, "-c", _BOOT, role, str(theirs.fileno())],
                workspace.environment(env, seed),
                handle=theirs.fileno(),
                cwd=workspace.cwd,
                stdin=subprocess.DEVNULL,
            )

    def send(self, order: object) -> None:
        self.channel.send(order)

    def receive(self) -> Message | None:
        # The exit is read first: a report sent just before the exit must not be missed.
        exited = self.exited()
        report: Message | None = self.channel.receive()
        return report or exited

    def waitables(self) -> Sequence[Any]:
        return self.channel.waitables()

    def close(self) -> Exited | None:
        self.kill()
        self.channel.close()
        return super().close()
