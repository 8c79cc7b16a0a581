"""Which device each rank of a test gets. It calls no device; `machine` names them."""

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
    """Where each of a test's ranks computes."""

    devices: tuple[int, ...] = ()
    """By rank; empty on CPU."""
    env: tuple[dict[str, str], ...] = ()
    """By rank; empty unless ranks share devices."""
    lease: leases.Lease | None = field(default=None, repr=False)
    uncounted: int = 0
    """How many devices it needs, of a type that only a rank can count."""
    is_required: bool = False
    """Whether the test fails, and is not skipped, if the rank counts too few."""


def place(
    case: Case, gated_gpus: int, share: bool, test: str, say: Callable[[str], None]
) -> Placement:
    """Waits for a lease on the test's devices. `gated_gpus` is what skip_if_lt_x_gpu asked for."""
    backend = case.backend
    take = functools.partial(leases.Lease, leases.default_folder(), purpose=test, say=say)
    if backend.device == "cpu":
        # Such a test picks its GPUs by number, so it must get the first ones.
        names = machine.devices()[:gated_gpus] if gated_gpus else ()
        return Placement(lease=take(names, len(names)) if names else None)
    slots = backend.device_slots(case.size)
    names = machine.devices(backend.device)
    if not names:
        # A device type that only the backend's setup hook knows.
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
    if machine.nccl_version() >= _NCCL_SHARES_NATIVELY and not machine.is_rocm():
        return {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    # NCCL takes each rank for another machine, and talks over sockets.
    return {"NCCL_HOSTID": f"c10d-rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
