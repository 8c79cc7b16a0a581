"""Process trees on POSIX, where a keeper process ends a program and all that it started."""

import contextlib
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from ..protocol.reports import Exited
from .base import Channel
from .keeper import kill_tree

# The keeper is run by its path, so that it starts without importing pytest.
_KEEPER = str(Path(__file__).with_name("keeper.py"))
_OUR_PREFIX = "PYTEST_C10D_"
_TREE = f"{_OUR_PREFIX}TREE"
_EXIT_SECONDS = 10


class ProcessTree:
    """A program and its descendants, which end when the controller does, however that happens."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        handle: int | None = None,
        **options: Any,
    ) -> None:
        """Starts the command, which inherits `handle`. The `options` go to `subprocess.Popen`."""
        self._name = secrets.token_hex(8)
        self._exited: Exited | None = None
        handles = [] if handle is None else [handle]
        ours, theirs = multiprocessing.Pipe()
        self._lifeline = Channel(ours)
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, _KEEPER, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *handles],
                # With this plugin's variables, the keeper would be mistaken for a script.
                env={name: text for name, text in env.items() if not name.startswith(_OUR_PREFIX)},
                # Ctrl-C then reaches only the controller, which stops the ranks in good order.
                start_new_session=True,
                **options,
            )
        self._lifeline.send((list(command), {**env, _TREE: self._name}, handles))

    def exited(self) -> Exited | None:
        """Returns how the program ended, or None while its keeper runs."""
        if self._exited is not None:
            return self._exited
        status = self._keeper.poll()
        if status is not None:
            if (told := self._lifeline.receive()) is not None:
                self._exited = Exited(told)
            else:
                self._kill_orphans()
                how = Exited(status).describe()
                self._exited = Exited(None, f"its keeper, process {self._keeper.pid}, {how}")
            self._lifeline.close()
        return self._exited

    def send_signal(self, number: int) -> None:
        """Has the keeper send a signal to the program's group. SIGKILL reaches the whole tree."""
        self._lifeline.send(int(number))

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def wait(self) -> Exited:
        """Waits for the keeper, and returns how the program ended. A stuck keeper is killed."""
        try:
            self._keeper.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._keeper.kill()
            self._keeper.wait()
        exited = self.exited()
        assert exited is not None
        return exited

    def _kill_orphans(self) -> None:
        """Kills the processes that a killed keeper has left behind.

        They are found by the keeper's session. A daemon has left that session, but still has the
        variable that names this tree.
        """
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_in_session = os.getsid(process.pid) == self._keeper.pid
                if is_in_session or process.environ().get(_TREE) == self._name:
                    kill_tree(process.pid)
