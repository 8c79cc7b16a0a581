"""What needs a build with NCCL, but no GPU and no ranks."""

import copy
import os
import subprocess
import sys

import pytest
import torch.distributed as dist

from pytest_c10d.backends import machine

pytestmark = pytest.mark.skipif(
    not dist.is_nccl_available(), reason="this build of torch has no nccl"
)

ATTEMPT = """
import sys, torch.distributed as dist
store = dist.FileStore(sys.argv[1], 1)
try:
    {call}
except (ValueError, RuntimeError) as error:
    print("refused:", error)
"""


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(
            "dist.init_process_group('nccl', store=store, rank=0, world_size=1)", id="init"
        ),
        pytest.param(
            "dist.ProcessGroupNCCL(store, 0, 1)",
            id="constructor",
            marks=pytest.mark.xfail(
                machine.release() >= (2, 15),
                reason="the constructor succeeds, and the destructor aborts the process",
                raises=AssertionError,
                strict=machine.release() == (2, 16),
            ),
        ),
    ],
)
def test_backend_is_refused(tmp_path, call):
    done = subprocess.run(
        [sys.executable, "-c", ATTEMPT.format(call=call), tmp_path / "store"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("refused:")
    assert "GPU" in done.stdout or "CUDA device" in done.stdout


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_options_can_be_copied(duplicate):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    copied = duplicate(options)
    options.config.max_ctas = 2
    options.is_high_priority_stream = False
    assert (copied.is_high_priority_stream, copied.config.max_ctas) == (True, 4)
