"""Makes a rank join each test's world, and leave it again."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

from ..._compat import patches, torch_api
from ...backends.backend import Backend
from ...early import generators
from ...marks.marker import Case
from ...protocol.orders import Invocation, Job
from ...protocol.reports import Departure
from . import stores
from . import world as worlds

if TYPE_CHECKING:
    import torch


class Membership:
    """A rank's place in a test's world: its environment, device, seed and default group."""

    def __init__(self, run: Invocation, depart: Callable[[Departure], None]) -> None:
        self._depart = depart
        self._agent: stores.AgentStore | None = None
        self._watches_rendezvous = False
        self._shared_root = run.shared_root
        self._set_up: set[Backend] = set()
        self._world: worlds.World | None = None
        self._world_name = ""
        self._group: object = None

    def join(self, job: Job, case: Case) -> None:
        """Sets up the backend, the device and the `World`, makes the group, and seeds the rank.

        A group that was kept from the last test is used again. With `init=False`, no group is made.
        """
        __tracebackhide__ = True
        import torch.distributed as dist

        if job.env:
            dist.set_debug_level_from_env()
        self._agent = stores.AgentStore(job, self._shared_root) if job.agent_port else None
        if self._agent and not self._watches_rendezvous:
            patches.watch_rendezvous(lambda *asked: self._agent and self._agent.find(*asked))
            self._watches_rendezvous = True
        if case.backend not in self._set_up:
            if case.backend.setup:
                case.backend.setup()
            self._set_up.add(case.backend)
        _check_devices(case.backend, job)
        if job.world_name != self._world_name:
            self._world = self._make_world(job, case)
            self._world_name = job.world_name
        assert self._world is not None
        worlds.set_current(self._world)
        if case.init and not self.group_is_intact():
            self._world.init_group()
            self._group = dist.group.WORLD
        # Ranks get different seeds, or a test of a broadcast could pass without any broadcast.
        generators.seed(job.seed + job.rank)

    def notes(self) -> tuple[str, ...]:
        """Returns what the stand-in for torchrun's store knows that may explain a failure."""
        return self._agent.notes if self._agent else ()

    def group_is_intact(self) -> bool:
        """Tells whether the default group is still the one that `join` has made."""
        dist = sys.modules["torch.distributed"]
        return self._group is not None and dist.group.WORLD is self._group

    def group_calls(self) -> int | None:
        """Returns how many calls the backend has counted on the default group, if that is known."""
        return None if self._group is None else torch_api.sequence_number(self._group)

    def leave(self) -> None:
        """Destroys the default group, and forgets the world."""
        __tracebackhide__ = True
        world = self._world
        self._world = None
        self._group = None
        try:
            if world:
                world.destroy_group()
        finally:
            worlds.set_current(None)

    def _make_world(self, job: Job, case: Case) -> worlds.World:
        return worlds.World(
            job.rank,
            job.size,
            _select_device(case.backend, job),
            case.backend,
            job.hosts,
            functools.partial(stores.open_store, job, self._shared_root),
            functools.partial(stores.make_shared_dir, job, self._shared_root),
            stores.group_timeout(job),
            self._depart,
        )


def _check_devices(backend: Backend, job: Job) -> None:
    """Skips or fails the test if there are too few devices of a type that only a rank can count.

    The backend's setup hook registers such a type, and the controller never runs that hook.
    """
    if job.devices_wanted:
        found = sys.modules["torch"].get_device_module(backend.device).device_count()
        if found < job.devices_wanted:
            lack = f"{backend} needs {job.devices_wanted} GPU(s) ({backend.device}), found {found}"
            if job.devices_are_required:
                pytest.fail(lack)
            pytest.skip(lack)


def _select_device(backend: Backend, job: Job) -> "torch.device":
    """Makes the rank's device the current one, and returns it."""
    import torch

    if backend.device == "cpu" or job.device is None:
        return torch.device("cpu")
    module = torch.get_device_module(backend.device)
    # If only a rank can count the devices, it is also the one to share them out.
    index = job.device % module.device_count() if job.devices_wanted else job.device
    module.set_device(index)
    return torch.device(backend.device, index)
