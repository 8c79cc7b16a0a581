"""A new interpreter that repeats the pytest run, and that cannot outlive the controller."""

import contextlib
import itertools
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ... import _python_private
from ...diagnosis.ring import FILE_BYTES
from ...errors import StartError
from ..files import RankFiles
from ..records import Exited, Invocation
from .base import Channel

if sys.platform == "win32":
    from .windows import ProcessTree
else:
    from .posix import ProcessTree

_BOOT = "from pytest_c10d.runner.rank.boot import main; main()"
_SPARE_BYTES = 64 * 1024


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

    def make_folders(self) -> None:
        with self.naming_the_folder():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            Path(self.env["TMPDIR"]).mkdir(mode=0o700, exist_ok=True)

    def check_exists(self) -> None:
        if not os.path.isdir(self.folder):
            raise StartError(f"the temp folder {self.folder} was removed while the test ran")

    def check_has_room(self) -> None:
        """For one more trace. Without that, ranks fail in ways that do not name the cause."""
        with self.naming_the_folder(), tempfile.TemporaryFile(dir=self.folder) as file:
            file.truncate(FILE_BYTES)
            file.write(bytes(_SPARE_BYTES))

    @contextlib.contextmanager
    def naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartError(
                f"cannot write to the temp folder {self.folder}: {error.strerror or error}. "
                "Make room there, or choose another with --basetemp."
            ) from None


class Worker:
    def __init__(
        self, site: Site, role: Literal["template", "rank"], env: Mapping[str, str]
    ) -> None:
        self.files = RankFiles(site.new_path(role))
        ours, theirs = multiprocessing.Pipe()
        self.channel = Channel(ours)  # type: ignore[arg-type, unused-ignore]
        with contextlib.ExitStack() as temporary:
            temporary.enter_context(theirs)
            with site.naming_the_folder():
                stdout, stderr = self.files.open("stdout"), self.files.open("stderr")
            temporary.callback(os.close, stdout)
            temporary.callback(os.close, stderr)
            handle = theirs.fileno()
            python = [sys.executable, "-u", *_python_private.interpreter_flags()]
            self._tree = ProcessTree(
                [*python, "-c", _BOOT, role, str(handle)],
                handle,
                cwd=site.cwd,
                env={**site.env, **env},
                stdout=stdout,
                stderr=stderr,
            )
        self.channel.send((site.invocation, self.files.stem))

    def exited(self) -> Exited | None:
        return self._tree.exited()

    def kill(self) -> None:
        self._tree.kill()

    def close(self) -> Exited:
        self.kill()
        self.channel.close()
        return self._tree.wait()

    def output(self) -> str:
        return (self.files.take("stdout") + self.files.take("stderr")).strip()
