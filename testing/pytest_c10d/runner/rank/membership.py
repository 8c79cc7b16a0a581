"""A rank's place in a test's world: its environment, device, seed and default group."""

import functools
import os
import sys
import zlib
from datetime import timedelta
from pathlib import Path
from typing import Any

from ... import world as worlds
from ...backend import Backend
from ...marker import Case
from ..records import Job
from . import warmup

# Longer than the deadline, whose report says more than a backend's timeout does.
_GROUP_TIMEOUT = timedelta(minutes=30)


class Membership:
    def __init__(self) -> None:
        self._set_up: set[Backend] = set()
        self._world: worlds.World | None = None
        self._group: object = None

    def join(self, job: Job, case: Case) -> None:
        __tracebackhide__ = True
        import torch.distributed as dist

        if case.env:
            os.environ.update(case.env)
            dist.set_debug_level_from_env()
        if case.backend not in self._set_up:
            if case.backend.setup:
                case.backend.setup()
            self._set_up.add(case.backend)
        self._world = worlds.World(
            job.rank,
            job.size,
            _select_device(case.backend, job.rank),
            case.backend,
            functools.partial(_file_store, job),
            functools.partial(_shared_dir, job),
            _timeout(job),
        )
        worlds.set_current(self._world)
        if case.init and not self.group_is_intact():
            self._world.init_group()
            self._group = dist.group.WORLD
        # By rank: equal random numbers would let a test of a broadcast pass without one.
        warmup.seed(zlib.crc32(f"{job.seed} {job.test[1]}".encode(errors="replace")) + job.rank)

    def group_is_intact(self) -> bool:
        dist = sys.modules["torch.distributed"]
        return self._group is not None and dist.group.WORLD is self._group

    def leave(self) -> None:
        __tracebackhide__ = True
        world, self._world, self._group = self._world, None, None
        try:
            if world:
                world.destroy_group()
        finally:
            worlds.set_current(None)


def _timeout(job: Job) -> timedelta:
    return max(_GROUP_TIMEOUT, timedelta(seconds=min(job.timeout, 1e6) + 60))


def _select_device(backend: Backend, rank: int) -> Any:
    import torch

    if backend.device == "cpu":
        return torch.device("cpu")
    index = backend.device_index(rank) if backend.device_index else rank
    torch.get_device_module(backend.device).set_device(index)
    return torch.device(backend.device, index)


def _file_store(job: Job) -> Any:
    import torch.distributed as dist

    store = dist.FileStore(f"{job.folder}.store", job.size)
    store.set_timeout(_timeout(job))
    return store


def _shared_dir(job: Job) -> Path:
    job.folder.mkdir(exist_ok=True)
    return job.folder
