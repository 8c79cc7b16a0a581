import collections
import ctypes
import functools
import os
import sys
import zlib
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest

from .._compat import torch_api
from ..backends.backend import Backend
from ..marks.marker import Case
from ..protocol.alone import ALONE
from ..protocol.orders import Invocation, Job
from ..protocol.reports import Departure
from ..unpatched import unpatched
from . import warmup
from . import world as worlds

# Longer than the deadline, whose report says more than a backend's timeout does.
_GROUP_TIMEOUT = timedelta(minutes=30)
_LONGEST_SECONDS = 1e6


class Membership:
    """A rank's place in a test's world: its environment, device, seed and default group."""

    def __init__(self, run: Invocation, depart: Callable[[Departure], None]) -> None:
        self._depart = depart
        self._agent: _AgentStore | None = None
        self._watches_rendezvous = False
        self._shared_root = run.shared_root
        self._set_up: set[Backend] = set()
        self._world: worlds.World | None = None
        self._group: object = None

    def join(self, job: Job, case: Case) -> None:
        __tracebackhide__ = True
        import torch.distributed as dist

        if job.env:
            os.environ.update({name: text for name, text in job.env.items() if name != ALONE})
            dist.set_debug_level_from_env()
        self._agent = _AgentStore(job, self._shared_root) if job.agent_port else None
        if self._agent and not self._watches_rendezvous:
            torch_api.watch_rendezvous(lambda *asked: self._agent and self._agent.find(*asked))
            self._watches_rendezvous = True
        if case.backend not in self._set_up:
            if case.backend.setup:
                case.backend.setup()
            self._set_up.add(case.backend)
        _check_devices(case.backend, job)
        self._world = worlds.World(
            job.rank,
            job.size,
            _select_device(case.backend, job),
            case.backend,
            job.hosts,
            functools.partial(_store, job, self._shared_root),
            functools.partial(_shared_dir, job, self._shared_root),
            _timeout(job),
            self._depart,
        )
        worlds.set_current(self._world)
        if case.init and not self.group_is_intact():
            self._world.init_group()
            self._group = dist.group.WORLD
        # By rank: equal random numbers would let a test of a broadcast pass without one.
        warmup.seed(
            zlib.crc32(f"{job.seed} {job.body.test[1]}".encode(errors="replace")) + job.rank
        )

    def group_is_intact(self) -> bool:
        dist = sys.modules["torch.distributed"]
        return self._group is not None and dist.group.WORLD is self._group

    def group_calls(self) -> int | None:
        return None if self._group is None else torch_api.sequence_number(self._group)

    def leave(self) -> None:
        __tracebackhide__ = True
        world, self._world, self._group = self._world, None, None
        try:
            if world:
                world.destroy_group()
        finally:
            worlds.set_current(None)


class _AgentStore:
    """What `init_process_group` gets in place of the store at MASTER_PORT."""

    def __init__(self, job: Job, root: Path) -> None:
        self._port = job.agent_port
        self._open = functools.cache(functools.partial(_store, job, root, "agent"))
        self._made: collections.Counter[int] = collections.Counter()

    def find(self, port: int, size: int) -> Any:
        if port != self._port:
            return None
        # A later group would otherwise read the addresses that an earlier one left.
        self._made[size] += 1
        return sys.modules["torch.distributed"].PrefixStore(
            f"{size}-{self._made[size]}", self._open()
        )


def _timeout(job: Job) -> timedelta:
    # A wait cannot be paused, so it has to outlast any stay in a debugger.
    seconds = job.timeout if job.debugging.obstacle else _LONGEST_SECONDS
    return max(_GROUP_TIMEOUT, timedelta(seconds=min(seconds, _LONGEST_SECONDS) + 60))


def _check_devices(backend: Backend, job: Job) -> None:
    """Of a type that only the backend's setup brings, the controller could count none."""
    if job.devices_wanted:
        found = sys.modules["torch"].get_device_module(backend.device).device_count()
        if found < job.devices_wanted:
            lack = f"{backend} needs {job.devices_wanted} GPU(s) ({backend.device}), found {found}"
            (pytest.fail if job.devices_are_required else pytest.skip)(lack)


def _select_device(backend: Backend, job: Job) -> Any:
    import torch

    if backend.device == "cpu" or job.device is None:
        return torch.device("cpu")
    torch.get_device_module(backend.device).set_device(job.device)
    return torch.device(backend.device, job.device)


@unpatched()
def _store(job: Job, root: Path, kind: str = "store") -> Any:
    import torch.distributed as dist

    if job.store_address:
        client = dist.TCPStore(*job.store_address, timeout=_timeout(job))
        return dist.PrefixStore(f"{job.world_name}.{kind}", client)
    store = dist.FileStore(str(_for_file_store(root) / f"{job.world_name}.{kind}"), job.size)
    store.set_timeout(_timeout(job))
    return store


@unpatched()
def _shared_dir(job: Job, root: Path) -> Path:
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
