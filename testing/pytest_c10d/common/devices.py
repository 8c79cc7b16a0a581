"""Helpers for the steps that a test does differently on an accelerator."""

import pytest
import torch
import torch.distributed as dist

from .. import World
from ..marks.gates import unsupported


def skip_on_cpu(world: World) -> None:
    __tracebackhide__ = True
    if world.device.type == "cpu":
        pytest.skip(f"needs an accelerator, and {world.backend} runs on the CPU")


def synchronize(world: World) -> None:
    """Waits until this rank's device has finished its work.

    On an accelerator, even a blocking call returns as soon as it is queued.
    """
    if world.device.type != "cpu":
        torch.get_device_module(world.device).synchronize(world.device)


def select_device(world: World) -> None:
    """Makes this rank's device current, since a new thread or process starts on device 0."""
    if world.device.type != "cpu":
        torch.get_device_module(world.device).set_device(world.device)


def init_with_device_id(world: World, device_id: torch.device | int | None) -> None:
    """Makes the default group with `device_id`, or skips if the backend has an `init` hook."""
    __tracebackhide__ = True
    backend = world.backend
    if backend.init:
        raise unsupported(f"{backend} is not made by init_process_group")
    dist.init_process_group(
        backend.backend_string,
        store=world.store,
        rank=world.rank,
        world_size=world.size,
        pg_options=backend.options() if backend.options else None,
        device_id=device_id,
    )
