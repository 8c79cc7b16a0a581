"""A process tree on POSIX that ends when the controller does, however that happens."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Run by path, so that it starts without importing pytest.
_KEEPER = str(Path(__file__).with_name("keeper.py"))
_EXIT_SECONDS = 10


class ProcessTree:
    def __init__(self, command: Sequence[str], handle: int, **options: Any) -> None:
        self._keeper = subprocess.Popen(
            [sys.executable, _KEEPER, str(handle), *command],
            # The keeper ends everything below it when this pipe closes.
            stdin=subprocess.PIPE,
            pass_fds=[handle],
            # Ctrl-C then reaches only the controller, which stops the ranks in good order.
            start_new_session=True,
            **options,
        )

    def status(self) -> int | None:
        return self._keeper.poll()

    def kill(self) -> None:
        lifeline = self._keeper.stdin
        if lifeline and not lifeline.closed:
            # A fork of this process may hold the pipe open, so closing it is not enough.
            with contextlib.suppress(OSError):
                os.write(lifeline.fileno(), b"\n")
            lifeline.close()

    def wait(self) -> int:
        try:
            return self._keeper.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._keeper.pid, signal.SIGKILL)
            return self._keeper.wait()
