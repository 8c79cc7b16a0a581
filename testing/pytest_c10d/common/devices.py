"""Helpers for the steps that a test does differently on an accelerator."""

import pytest
import torch
import torch.distributed as dist

from .. import World
from ..backends import machine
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


def obstacle_to_splitting(world: World) -> str | None:
    """Returns why this torch cannot split a group on the world's device, or None if it can."""
    if not (_is_on_an_accelerator(world) or machine.splits_on_a_cpu()):
        return "split_group, which this torch offers only on an accelerator"
    if machine.release() <= (2, 10) and world.device.type != "cuda":
        return "split_group, which this torch offers only on CUDA"
    return None


def init_for_splitting(world: World) -> None:
    """Makes a default group that `split_group` accepts. On an accelerator it is a bound one."""
    __tracebackhide__ = True
    init_with_device_id(world, world.device if _is_on_an_accelerator(world) else None)


def _is_on_an_accelerator(world: World) -> bool:
    return world.device.type != "cpu" and torch.accelerator.is_available()
