"""A new interpreter that repeats the pytest run, and that cannot outlive the controller."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..files import RankFiles
from ..records import Invocation
from .base import Channel

_BOOT = "from pytest_c10d.runner.rank.boot import main; main()"
_EXIT_SECONDS = 10


@dataclass
class Site:
    """Where and how this run's workers start."""

    invocation: Invocation
    cwd: Path
    env: Mapping[str, str]
    folder: Path
    start_timeout: float
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def new_path(self, prefix: str) -> Path:
        return self.folder / f"{prefix}-{next(self._numbers)}"


class Worker:
    def __init__(
        self, site: Site, role: Literal["template", "rank"], env: Mapping[str, str]
    ) -> None:
        self.files = RankFiles(site.new_path(role))
        ours, theirs = multiprocessing.Pipe()
        self.channel = Channel(ours)  # type: ignore[arg-type, unused-ignore]
        with contextlib.ExitStack() as temporary:
            temporary.enter_context(theirs)
            stdout, stderr = self.files.open("stdout"), self.files.open("stderr")
            temporary.callback(os.close, stdout)
            temporary.callback(os.close, stderr)
            self._process = subprocess.Popen(
                [sys.executable, *_interpreter_flags(), "-c", _BOOT, role, str(theirs.fileno())],
                cwd=site.cwd,
                env={**site.env, **env},
                # The worker ends everything below it when this pipe closes, however we die.
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                **_passing(theirs.fileno()),
            )
        self.channel.send((site.invocation, self.files.stem))

    def status(self) -> int | None:
        return self._process.poll()

    def kill(self) -> None:
        assert self._process.stdin is not None
        if not self._process.stdin.closed:
            # A fork of this process may hold the pipe open, so closing it is not enough.
            with contextlib.suppress(OSError):
                os.write(self._process.stdin.fileno(), b"\n")
            self._process.stdin.close()

    def close(self) -> int:
        self.kill()
        self.channel.close()
        try:
            return self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            return self._process.wait()

    def output(self) -> str:
        return (self.files.take("stdout") + self.files.take("stderr")).strip()


def _passing(handle: int) -> dict[str, Any]:
    # In a session of its own, Ctrl-C reaches only the controller, which then stops the ranks.
    return {"pass_fds": [handle], "start_new_session": True}


def _interpreter_flags() -> list[str]:
    flags = [f"-W{option}" for option in sys.warnoptions]
    flags += ["-O"] * sys.flags.optimize + ["-B"] * sys.dont_write_bytecode
    return flags + ["-Xdev"] * sys.flags.dev_mode + ["-Xutf8"] * sys.flags.utf8_mode
