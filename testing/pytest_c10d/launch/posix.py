import contextlib
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from ..protocol.reports import Exited
from .keeper import kill_tree

# Run by path, so that it starts without importing pytest.
_KEEPER = str(Path(__file__).with_name("keeper.py"))
_TREE = "PYTEST_C10D_TREE"
_EXIT_SECONDS = 10


class ProcessTree:
    """A process tree on POSIX that ends when the controller does, however that happens."""

    def __init__(
        self, command: Sequence[str], handle: int, env: dict[str, str], **options: Any
    ) -> None:
        self._name = secrets.token_hex(8)
        self._exited: Exited | None = None
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, _KEEPER, str(handle), *command],
                # The keeper ends everything below it when this closes.
                stdin=theirs.fileno(),
                pass_fds=[handle],
                env=env | {_TREE: self._name},
                # Ctrl-C then reaches only the controller, which stops the ranks in good order.
                start_new_session=True,
                **options,
            )

    def exited(self) -> Exited | None:
        if self._exited is None and (status := self._keeper.poll()) is not None:
            told = b""
            with self._lifeline, contextlib.suppress(OSError):
                told = self._lifeline.recv(16, socket.MSG_DONTWAIT)
            if told:
                self._exited = Exited(int(told))
            else:
                self._kill_orphans()
                how = Exited(status).describe()
                self._exited = Exited(None, f"its keeper, process {self._keeper.pid}, {how}")
        return self._exited

    def kill(self) -> None:
        # A fork of this process may hold the socket open, so closing it would not be enough.
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def wait(self) -> Exited:
        try:
            self._keeper.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._keeper.kill()
            self._keeper.wait()
        exited = self.exited()
        assert exited is not None
        return exited

    def _kill_orphans(self) -> None:
        """For a keeper that was killed. A daemon has left its session, but has its variable."""
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_in_session = os.getsid(process.pid) == self._keeper.pid
                if is_in_session or process.environ().get(_TREE) == self._name:
                    kill_tree(process.pid)
