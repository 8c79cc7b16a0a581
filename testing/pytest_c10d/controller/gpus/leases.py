"""Leases on devices, between all the pytest processes of a machine. It knows only their names.

A lease is a set of file locks, which the system frees when their holder dies.
"""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from ...errors import StartError

_POLL = 0.05
_SILENT_SECONDS = 1.0


def default_folder() -> Path:
    """The same for every run on the machine. PYTEST_C10D_LEASE_DIR names another."""
    chosen = os.environ.get("PYTEST_C10D_LEASE_DIR")
    return Path(chosen) if chosen else Path(tempfile.gettempdir(), "pytest-c10d-leases")


class Lease:
    """Waits until `count` of the named devices are free, and holds them until released.

    Others who wait are told of `purpose`. This one's own waiting is told to `say`.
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
        self._held: dict[int, BaseFileLock] = {}
        try:
            with contextlib.suppress(FileExistsError):
                folder.mkdir(parents=True)
                # Other users' runs lease here too.
                folder.chmod(0o777)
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

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].release()

    def _gather(
        self, folder: Path, names: Sequence[str], count: int, say: Callable[[str], None]
    ) -> None:
        # Only the head of the queue holds a part of what it needs, so no two can deadlock,
        # and small leases cannot starve a large one.
        queue, locks = _lock(folder, "queue"), [_lock(folder, f"device-{name}") for name in names]
        speak_at = time.monotonic() + _SILENT_SECONDS
        told = ""
        try:
            while True:
                is_head = queue.is_locked or self._take(queue)
                for index, lock in enumerate(locks if is_head else ()):
                    if len(self._held) < count and index not in self._held and self._take(lock):
                        self._held[index] = lock
                if len(self._held) == count:
                    return
                ahead = [lock for lock in locks if not lock.is_locked] if is_head else [queue]
                if not told and time.monotonic() > speak_at:
                    holders = " and ".join(dict.fromkeys(map(_holder_of, ahead)))
                    say(told := f"{self._holder} is waiting for {count} GPU(s), behind {holders}")
                time.sleep(_POLL)
        finally:
            queue.release()

    def _take(self, lock: BaseFileLock) -> bool:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        note = Path(lock.lock_file).with_suffix(".holder")
        # A courtesy, which a folder shared with other users may not allow.
        with contextlib.suppress(OSError):
            note.unlink(missing_ok=True)
            with note.open("x", encoding="utf-8", errors="replace") as file:
                file.write(self._holder)
        return True


def _holder_of(lock: BaseFileLock) -> str:
    try:
        return Path(lock.lock_file).with_suffix(".holder").read_text("utf-8", "replace")
    except OSError:
        return f"whoever holds {lock.lock_file}"


def _lock(folder: Path, name: str) -> BaseFileLock:
    return FileLock(folder / (re.sub(r"[^\w-]", "_", name) + ".lock"), mode=0o666)
