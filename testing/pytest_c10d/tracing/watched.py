"""Traces a watched process: a script, or any process below a script or below `--c10d-adopt`.

The package `watching` reads these traces in the controller. A process attaches when it makes its
first default group. Each default group gets a trace of its own, since a pool's worker may be in one
world after another.
"""

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._compat import patches
from ..early.script import PRETEND
from ..protocol import watched
from ..protocol.rules import NCCL_RULES, Rule
from ..unpatched import Real, unpatched
from . import attach

if TYPE_CHECKING:
    from torch.distributed import Store

    from .attachment import Attachment

_TOKEN_KEY = "pytest-c10d/world"
_BACKENDS_WITH_OWN_RULES = ("nccl", "xccl")


class _Process:
    """The state of watching in this process. A fork inherits it, and then attaches for itself."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.is_patched = False
        self.is_a_runners = False
        """Whether the runner traces this process already, so that its worlds are not followed here.
        """
        self._watches_tasks = False
        self.attachment: Attachment | None = None
        self._settings = watched.Settings(0, [])
        self._has_settings_in = 0
        """The pid of the process that has read the settings and attached."""
        self._stem = ""

    @property
    def _own(self) -> "Attachment | None":
        """Returns this process's attachment, or None if it has none or has only inherited one."""
        return self.attachment if self.attachment and self.attachment.pid == os.getpid() else None

    def attach_once(self) -> None:
        """Starts tracing this process, unless it is traced already or is pytest itself."""
        if self._has_settings_in == os.getpid() or self.is_a_runners or not self.folder:
            return
        # If the settings file is missing, pytest has ended.
        with unpatched(), contextlib.suppress(FileNotFoundError):
            self._settings = watched.Settings(
                *json.loads((self.folder / watched.SETTINGS).read_text())
            )
            if self._settings.pytest_pid != os.getpid():
                self._has_settings_in = os.getpid()
                self._attach(self.folder)

    def _attach(self, folder: Path) -> None:
        import psutil

        from .._compat import pools_api

        if not self._watches_tasks:
            self._watches_tasks = True
            pools_api.watch_tasks(self._begin_task, self._end_task)
            pools_api.when_a_child_raises(self._note_an_uncaught_error)
        self.attachment = self._own or attach(folder, rules=self._settings.rules)
        self.attachment.at_exit.callback(self._note_an_uncaught_error)
        pid = self._settings.pytest_pid
        exists = psutil.pid_exists
        self.attachment.sampler.each_second = lambda: exists(pid) or Real.exit(1)

    def make_world(
        self, make: Callable[[], Any], size: int, rank: int, store: "Store", backend: str
    ) -> Any:
        """Makes a default group by calling `make`, in a new trace, and announces it to pytest."""
        __tracebackhide__ = True
        if self.is_a_runners or not (self._own and self.folder and self.folder.is_dir()):
            return make()
        has_own_rules = str(backend).lower().startswith(_BACKENDS_WITH_OWN_RULES)
        has_nccl_rules = bool(os.environ.get(PRETEND)) or not has_own_rules
        rules = set(self._settings.rules) - (set() if has_nccl_rules else NCCL_RULES)
        with unpatched():
            token = _token_of(store, size)
            self._stem = str(self.folder / f"{os.getpid()}-{os.urandom(4).hex()}")
            self._own.sampler.begin_trace(self._stem + watched.TRACE)
        with self._own.sampler.joining(rank, size, rules):
            made = make()
        # The arrival is written last, so that a failed attempt takes no place in the next world.
        arrival = watched.Arrival(Real.monotonic(), token, rank, size, os.getpid(), has_nccl_rules)
        self._write(watched.ARRIVAL, json.dumps(arrival))
        return made

    def _begin_task(self) -> None:
        if self._own:
            self._own.sampler.finished = False
            if checker := self._own.sampler.tracer.checker:
                checker.forget_violations()

    def _end_task(self, raised: str) -> None:
        if self._own:
            if raised:
                self._write(watched.RAISED, raised)
            self._own.sampler.end_phase()
            self._own.sampler.finished = True

    def _note_an_uncaught_error(self) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if error and not (isinstance(error, SystemExit) and not error.code):
            self._write(watched.RAISED, "".join(traceback.format_exception(error)))

    def _write(self, suffix: str, text: str) -> None:
        """Writes a file beside the present trace, so that no reader sees it half written."""
        if not self._stem:
            return
        with unpatched(), contextlib.suppress(FileNotFoundError):
            Path(f"{self._stem}.part").write_text(text, "utf-8", "backslashreplace")
            os.replace(f"{self._stem}.part", self._stem + suffix)


_process = _Process()


def follow(folder: str) -> None:
    """Has each default group of this process traced into `folder` from now on.

    `torch.distributed` must be loaded. A worker of xdist calls this again, with its own folder.
    """
    _process.folder = Path(folder)
    if not _process.is_patched and sys.modules["torch.distributed"].is_available():
        _process.is_patched = True
        patches.around_default_groups(_process.attach_once, _process.make_world)


def attach_now(path: str, rules: Collection[Rule], *, follows_worlds: bool) -> "Attachment":
    """Starts tracing a rank of a script into the file at `path`.

    With `follows_worlds`, that file is used only until the script makes its first default group.
    """
    from .attachment import Attachment

    _process.is_a_runners = not follows_worlds
    _process.attachment = Attachment(path, rules)
    return _process.attachment


def stand_down() -> None:
    """Turns watching off in a rank of the runner, which is traced already."""
    _process.is_a_runners = True


def _token_of(store: Any, size: int) -> str:
    """Returns a token that is equal in all ranks which share the store.

    The first rank to arrive chooses the token. If the store cannot do that, each rank gets its own.
    """
    own = os.urandom(8).hex()
    with contextlib.suppress(Exception):
        return str(store.compare_set(_TOKEN_KEY, "", own).decode()) if size > 1 else own
    return own
