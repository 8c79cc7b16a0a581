"""A new interpreter that repeats the pytest run, and that cannot outlive the controller."""

import contextlib
import itertools
import multiprocessing
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..files import RankFiles
from ..records import Invocation
from .base import Channel

if sys.platform == "win32":
    from .windows import ProcessTree
else:
    from .posix import ProcessTree

_BOOT = "from pytest_c10d.runner.rank.boot import main; main()"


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
            handle = theirs.fileno()
            self._tree = ProcessTree(
                [sys.executable, *_interpreter_flags(), "-c", _BOOT, role, str(handle)],
                handle,
                cwd=site.cwd,
                env={**site.env, **env},
                stdout=stdout,
                stderr=stderr,
            )
        self.channel.send((site.invocation, self.files.stem))

    def status(self) -> int | None:
        return self._tree.status()

    def kill(self) -> None:
        self._tree.kill()

    def close(self) -> int:
        self.kill()
        self.channel.close()
        return self._tree.wait()

    def output(self) -> str:
        return (self.files.take("stdout") + self.files.take("stderr")).strip()


def _interpreter_flags() -> list[str]:
    flags = [f"-W{option}" for option in sys.warnoptions]
    flags += ["-O"] * sys.flags.optimize + ["-B"] * sys.dont_write_bytecode
    return flags + ["-Xdev"] * sys.flags.dev_mode + ["-Xutf8"] * sys.flags.utf8_mode
