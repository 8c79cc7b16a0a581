"""Chooses the device of each rank of a test.

This module makes no call on a device. It gets the devices' names from `machine`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from ...backends import machine
from ...marks.marker import Case
from . import leases

# From this release NCCL has a switch for several ranks on one GPU.
_NCCL_SHARES_NATIVELY = (2, 30)


@dataclass
class Placement:
    """The devices on which a test's ranks compute, and the lease that reserves them."""

    devices: tuple[int, ...] = ()
    """The index of each rank's device. It is empty for a backend on the CPU."""
    env: tuple[dict[str, str], ...] = ()
    """The variables that each rank needs to share a device. It is empty if no ranks share one."""
    lease: leases.Lease | None = field(default=None, repr=False)
    uncounted: int = 0
    """How many devices the test needs, if they are of a type that only a rank can count."""
    is_required: bool = False
    """Whether the test fails, and is not skipped, if a rank counts too few devices."""


def place(
    case: Case, gated_gpus: int, share: bool, test: str, say: Callable[[str], None]
) -> Placement:
    """Waits for a lease on the test's devices, and returns each rank's device.

    `gated_gpus` is the number of GPUs that `skip_if_lt_x_gpu` has asked for.
    """
    backend = case.backend
    take = functools.partial(leases.Lease, leases.default_folder(), purpose=test, say=say)
    if backend.device == "cpu":
        # A test on a CPU backend picks any GPUs by number, so it must get the first ones.
        names = machine.devices()[:gated_gpus] if gated_gpus else ()
        return Placement(lease=take(names, len(names)) if names else None)
    slots = backend.device_slots(case.size)
    names = machine.devices(backend.device)
    if not names:
        # Only the backend's setup hook knows this device type, so there is nothing to lease.
        return Placement(slots, uncounted=1 if share else max(slots) + 1)
    count = min(max(max(slots) + 1, gated_gpus), len(names))
    # A test that makes its own group, or has a LOCAL_RANK, may pick its devices by number.
    is_told = case.init and not (backend.init or case.torchrun_env)
    lease = take(names if is_told else names[:count], count)
    devices = tuple(lease.indices[slot % count] for slot in slots)
    shared = share and len(set(devices)) < case.size and "nccl" in backend.torch_backends
    env = tuple(_sharing(rank) for rank in range(case.size)) if shared else ()
    return Placement(devices, env, lease)


def _sharing(rank: int) -> dict[str, str]:
    """Returns the variables with which NCCL accepts several ranks on one GPU."""
    if machine.nccl_version() >= _NCCL_SHARES_NATIVELY and not machine.is_rocm():
        return {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    # NCCL takes each rank for another machine, and talks over sockets.
    return {"NCCL_HOSTID": f"c10d-rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
