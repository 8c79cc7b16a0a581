"""Leases on devices, between all the pytest processes of a machine. It knows only their names.

A lease is a set of file locks, which the system frees when their holder dies.
"""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

_POLL = 0.05


def default_folder() -> Path:
    """The same for every run on the machine. PYTEST_C10D_LEASE_DIR names another."""
    chosen = os.environ.get("PYTEST_C10D_LEASE_DIR")
    return Path(chosen) if chosen else Path(tempfile.gettempdir(), "pytest-c10d-leases")


class Lease:
    """Waits until `count` of the named devices are free, and holds them until released."""

    def __init__(self, folder: Path, names: Sequence[str], count: int) -> None:
        if count > len(names):
            raise ValueError(f"cannot lease {count} of {len(names)} devices")
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            # Other users' runs lease here too.
            folder.chmod(0o777)
        self._held: dict[int, BaseFileLock] = {}
        try:
            # Only the head of the queue holds a part of what it needs, so no two can deadlock,
            # and small leases cannot starve a large one.
            with _lock(folder, "queue"):
                self._gather([_lock(folder, f"device-{name}") for name in names], count)
        except BaseException:
            self.release()
            raise
        self.indices = tuple(sorted(self._held))

    def _gather(self, locks: Sequence[BaseFileLock], count: int) -> None:
        while True:
            for index, lock in enumerate(locks):
                if len(self._held) < count and index not in self._held:
                    with contextlib.suppress(Timeout):
                        lock.acquire(blocking=False)
                        self._held[index] = lock
            if len(self._held) == count:
                return
            time.sleep(_POLL)

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].release()


def _lock(folder: Path, name: str) -> BaseFileLock:
    return FileLock(folder / (re.sub(r"[^\w-]", "_", name) + ".lock"), mode=0o666)
