"""The stores and the folder in which a test's ranks meet."""

import ctypes
import functools
import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol.orders import Job
from ...unpatched import unpatched

if TYPE_CHECKING:
    from torch.distributed import Store

# A group must outlast the test's deadline, whose report says more than a backend's timeout does.
_GROUP_TIMEOUT = timedelta(minutes=30)
_LONGEST_SECONDS = 1e6
_MOST_KEYS_NAMED = 2
_STALE = (
    "Likely cause: init_process_group was called again, and torchrun's store still has the stale "
    "keys of the earlier group, such as {}. A rank that is early reads an old address there.\n"
    "What to try: make the default group once, or give each one a store of its own, such as a "
    "PrefixStore with a new prefix."
)


class AgentStore:
    """The stand-in for torchrun's store, which `init_process_group` looks for at MASTER_PORT."""

    def __init__(self, job: Job, root: Path) -> None:
        self._port = job.agent_port
        self._open = functools.cache(functools.partial(open_store, job, root, "agent"))
        self._has_been_used = False
        self.notes: tuple[str, ...] = ()
        """An explanation for a later failure, once a second default group has used the store."""

    def find(self, port: int) -> "Store | None":
        """Returns the store if `port` is the MASTER_PORT that the rank was given, or else None.

        Like torchrun's store, it keeps its keys from one default group to the next.
        """
        if port != self._port:
            return None
        if self._has_been_used:
            keys = sorted(self._open().list_keys())
            self.notes = (_STALE.format(", ".join(keys[:_MOST_KEYS_NAMED])),)
        self._has_been_used = True
        return self._open()


def group_timeout(job: Job) -> timedelta:
    """Returns the timeout for a test's groups and stores, which outlasts the test's deadline."""
    # A wait cannot be paused, so it has to outlast any stay in a debugger.
    seconds = job.timeout if job.debugging.obstacle else _LONGEST_SECONDS
    return max(_GROUP_TIMEOUT, timedelta(seconds=min(seconds, _LONGEST_SECONDS) + 60))


@unpatched()
def open_store(job: Job, root: Path, kind: str = "store") -> "Store":
    """Opens the test's own store, or with the kind "agent" the stand-in for torchrun's."""
    import torch.distributed as dist

    if job.store_address:
        client = dist.TCPStore(*job.store_address, timeout=group_timeout(job))
        return dist.PrefixStore(f"{job.world_name}.{kind}", client)
    # An agent's store may have any number of users. With no size, they never delete its file.
    size = job.size if kind == "store" else -1
    store = dist.FileStore(str(_for_file_store(root) / f"{job.world_name}.{kind}"), size)
    store.set_timeout(group_timeout(job))
    return store


@unpatched()
def make_shared_dir(job: Job, root: Path) -> Path:
    """Makes the folder that the test's ranks on this host share, and returns it."""
    # Tests make file stores of their own in this folder, so FileStore must be able to open it.
    folder = _for_file_store(root) / job.world_name
    folder.mkdir(exist_ok=True)
    return folder


def _for_file_store(folder: Path) -> Path:
    """Returns a path to an existing folder that `FileStore` can open.

    On Windows, `FileStore` opens only ASCII paths.
    """
    if sys.platform == "win32" and not str(folder).isascii():
        buffer = ctypes.create_unicode_buffer(32768)
        ctypes.windll.kernel32.GetShortPathNameW(str(folder), buffer, len(buffer))
        if buffer.value and buffer.value.isascii():
            return Path(buffer.value)
        if folder.drive == Path.cwd().drive and os.path.relpath(folder).isascii():
            return Path(os.path.relpath(folder))
        raise OSError(
            f"torch's FileStore cannot open {folder}, which is not ASCII and has no short name; "
            "choose another folder with --basetemp"
        )
    return folder
