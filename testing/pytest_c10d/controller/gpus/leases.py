"""Leases that share a machine's devices among all of its pytest processes.

A lease is a set of file locks, which the system frees when their holder dies. This module knows a
device only by its name.
"""

import contextlib
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ...errors import StartError
from ...launch.workspace import SHORT_TEMP
from .locks import Lock

_POLL = 0.05
_SILENT_SECONDS = 1.0
_IS_WINDOWS = sys.platform == "win32"


def default_folder() -> Path:
    """Returns the folder of the lock files, which is the same for every run on the machine.

    The variable PYTEST_C10D_LEASE_DIR names another folder.
    """
    chosen = os.environ.get("PYTEST_C10D_LEASE_DIR")
    if chosen:
        return Path(chosen)
    # The usual temp folder will not do, since it differs between users and between jobs.
    for_all = os.environ.get("PROGRAMDATA", "C:/ProgramData") if _IS_WINDOWS else SHORT_TEMP
    return Path(for_all, "pytest-c10d-leases")


class Lease:
    """An exclusive hold on `count` of the named devices, which lasts until `release`.

    The constructor waits until that many devices are free. If the wait is long, it calls `say` with
    a message. Other processes that wait for this lease are shown its `purpose`.
    """

    def __init__(
        self,
        folder: Path,
        names: Sequence[str],
        count: int,
        purpose: str = "",
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        if count > len(names):
            raise ValueError(f"cannot lease {count} of {len(names)} devices")
        self._holder = f"process {os.getpid()}" + (f" ({purpose})" if purpose else "")
        self._held: dict[int, Lock] = {}
        try:
            _prepare(folder)
            self._gather(folder, names, count, say)
        except BaseException as error:
            self.release()
            if isinstance(error, OSError):
                raise StartError(
                    f"cannot lease GPUs in {folder}: {error.strerror or error}. "
                    "PYTEST_C10D_LEASE_DIR chooses another folder."
                ) from None
            raise
        self.indices = tuple(sorted(self._held))
        """The positions in `names` of the devices that are held."""

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].release()

    def _gather(
        self, folder: Path, names: Sequence[str], count: int, say: Callable[[str], None]
    ) -> None:
        """Waits for its turn in the queue, and then takes devices until it holds `count`."""
        # Only the head of the queue holds a part of what it needs, so no two can deadlock,
        # and small leases cannot starve a large one.
        queue = _lock(folder, "queue")
        locks = [_lock(folder, f"device-{name}") for name in names]
        speak_at = time.monotonic() + _SILENT_SECONDS
        told = ""
        try:
            while True:
                is_head = queue.is_held or queue.take(self._holder)
                if is_head:
                    for index, lock in enumerate(locks):
                        if len(self._held) < count and not lock.is_held and lock.take(self._holder):
                            self._held[index] = lock
                if len(self._held) == count:
                    return
                ahead = [lock for lock in locks if not lock.is_held] if is_head else [queue]
                if not told and time.monotonic() > speak_at:
                    holders = " and ".join(dict.fromkeys(map(Lock.holder, ahead)))
                    told = f"{self._holder} is waiting for {count} GPU(s), behind {holders}"
                    say(told)
                time.sleep(_POLL)
        finally:
            queue.release()


def _prepare(folder: Path) -> None:
    """Makes the folder of the lock files, and refuses a folder that other users could abuse.

    Other users' runs lease here too, and the sticky bit keeps them from removing this run's locks.
    """
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    if _IS_WINDOWS:
        return
    found = folder.lstat()
    is_ours = found.st_uid == os.getuid()
    if stat.S_ISLNK(found.st_mode):
        if not (is_ours or found.st_uid == 0):
            raise OSError("it is a link that another user has made")
    elif found.st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
        if not is_ours:
            raise OSError("anyone may remove the locks in it; its owner should give it mode 1777")
        folder.chmod(0o1777)


def _lock(folder: Path, name: str) -> Lock:
    return Lock(folder / (re.sub(r"[^\w-]", "_", name) + ".lock"))
