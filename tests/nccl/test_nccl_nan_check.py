"""TORCH_NCCL_NAN_CHECK."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import NCCL, requires_nccl

pytestmark = requires_nccl
CHECKED = {"TORCH_NCCL_NAN_CHECK": "1"}

# A process of its own: the check ruins the CUDA context, and on ROCm it kills by a signal.
SEND_NAN = """
import sys, torch, torch.distributed as dist
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=0)
tensor = torch.ones(4099, device="cuda:0").to(getattr(torch, sys.argv[1]))
for what in ("clean", "NaN"):
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    print(what, "went through", flush=True)
    tensor[int(sys.argv[2])] = torch.nan
"""


@pytest.mark.parametrize(("dtype", "index"), [("float32", 0), ("float16", -1), ("float64", 2050)])
def test_nan_in_sent_data_aborts(dtype, index):
    done = subprocess.run(
        [sys.executable, "-c", SEND_NAN, dtype, str(index)],
        env={"NCCL_SOCKET_IFNAME": "lo", **os.environ, **CHECKED},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "clean went through" in done.stdout, done.stderr
    assert "NaN went through" not in done.stdout
    assert done.returncode != 0


@pytest.mark.ranks(2, backend=NCCL, env=CHECKED)
def test_nan_in_a_receive_buffer_is_allowed(world):
    clean = torch.arange(5.0, device=world.device)
    tensor = clean.clone() if world.rank == 1 else torch.full_like(clean, torch.nan)
    dist.broadcast(tensor, 1)
    assert tensor.tolist() == clean.tolist()

    slots = [torch.full_like(clean, torch.nan) for _ in range(2)]
    dist.all_gather(slots, clean + world.rank)
    assert [slot.tolist() for slot in slots] == [clean.tolist(), (clean + 1).tolist()]

    tensor = clean.clone() if world.rank == 1 else torch.full_like(clean, torch.nan)
    (dist.send if world.rank == 1 else dist.recv)(tensor, 1 - world.rank)
    assert tensor.tolist() == clean.tolist()
