"""The stores and the folder in which a test's ranks meet."""

import ctypes
import functools
import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

from ...protocol.orders import Job
from ...unpatched import unpatched

# Longer than the deadline, whose report says more than a backend's timeout does.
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
    """What `init_process_group` gets in place of the store at MASTER_PORT."""

    def __init__(self, job: Job, root: Path) -> None:
        self._port = job.agent_port
        self._open = functools.cache(functools.partial(open_store, job, root, "agent"))
        self._has_been_used = False
        self.notes: tuple[str, ...] = ()

    def find(self, port: int) -> Any:
        """As torchrun's store, it keeps its keys from one default group to the next."""
        if port != self._port:
            return None
        if self._has_been_used:
            keys = sorted(self._open().list_keys())
            self.notes = (_STALE.format(", ".join(keys[:_MOST_KEYS_NAMED])),)
        self._has_been_used = True
        return self._open()


def group_timeout(job: Job) -> timedelta:
    # A wait cannot be paused, so it has to outlast any stay in a debugger.
    seconds = job.timeout if job.debugging.obstacle else _LONGEST_SECONDS
    return max(_GROUP_TIMEOUT, timedelta(seconds=min(seconds, _LONGEST_SECONDS) + 60))


@unpatched()
def open_store(job: Job, root: Path, kind: str = "store") -> Any:
    import torch.distributed as dist

    if job.store_address:
        client = dist.TCPStore(*job.store_address, timeout=group_timeout(job))
        return dist.PrefixStore(f"{job.world_name}.{kind}", client)
    # With no size it is never deleted by its users, of which an agent's store may have any number.
    size = job.size if kind == "store" else -1
    store = dist.FileStore(str(_for_file_store(root) / f"{job.world_name}.{kind}"), size)
    store.set_timeout(group_timeout(job))
    return store


@unpatched()
def make_shared_dir(job: Job, root: Path) -> Path:
    # Tests make file stores of their own in it.
    folder = _for_file_store(root) / job.world_name
    folder.mkdir(exist_ok=True)
    return folder


def _for_file_store(folder: Path) -> Path:
    """Another name for an existing folder. On Windows, FileStore opens only ASCII paths."""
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
