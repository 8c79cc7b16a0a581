"""The bases on a PrivateUse1 device, as its maintainer would run them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_c10d.backends import machine

EXAMPLE = Path(__file__).parents[2] / "examples" / "host_device"
# torch 2.10 splits only on CUDA, and 2.16 splits no group that is written in Python.
SPLITS = (2, 10) < machine.release() < (2, 16)
DEVICE_TESTS = (
    "test_side_stream or device_id or no_device_selected or emptying or bfloat16_hooks or "
    "(test_collective and hostlink-2-)" + (" or (_split and not 8)" if SPLITS else "")
)

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which(os.environ.get("CXX", "c++")),
    reason="needs Linux and a C++ compiler",
)


def c10d_test(folder, *args, module="pytest_c10d"):
    env = os.environ | {"PYTHONPATH": str(EXAMPLE)}
    options = {"cwd": folder, "env": env, "timeout": 1500, "text": True, "capture_output": True}
    subprocess.run([sys.executable, EXAMPLE / "host_device.py"], check=True, **options)
    run = subprocess.run([sys.executable, "-m", module, *args], **options)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def passed_in(folder, *args):
    c10d_test(folder, "check", *args, "--c10d-share-gpu", "--report=it.json")
    tests = json.loads((folder / "it.json").read_text())["tests"]
    names = (test["id"].rpartition("::")[2] for test in tests if test["outcome"] == "passed")
    return {name.partition("[")[0] for name in names}


def test_the_device_tests_pass_with_only_a_name_a_hook_and_a_device(tmp_path):
    target = ("hostlink", "--setup", "host_device:register", "--device", "host")
    assert passed_in(tmp_path, *target, "-k", DEVICE_TESTS) >= {
        *("test_side_stream", "test_init_with_device_id", "test_barrier_with_device_ids"),
        "test_collective",
        *(["test_nested_split"] if SPLITS else []),
    }


@pytest.mark.exhaustive
def test_the_whole_suite_passes(tmp_path):
    assert passed_in(tmp_path, "host_device:HOST", "-n2") >= {
        *("test_interpreter_exits_cleanly", "test_functional_compiled", "test_pairs"),
        "test_collectives_on_seven_ranks",
    }


@pytest.mark.exhaustive
def test_discover_finds_the_interfaces_and_keeps_the_device(tmp_path):
    target = ("hostlink", "--setup", "host_device:register", "--device", "host")
    text = c10d_test(tmp_path, "discover", *target, "-k", "test_interface")
    assert 'device="host"' in text
    unsupported = re.findall(r'"(\w+)"', text.partition("unsupported=[")[2].partition("]")[0])
    assert unsupported == (["shrink"] if SPLITS else ["shrink", "split"])


@pytest.mark.exhaustive
def test_training_is_compared_on_the_device(tmp_path):
    (tmp_path / "test_it.py").write_text(
        """
import pytest, torch
from host_device import HOST
from pytest_c10d import RankFailure

def train(world, bypass=False):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(world.device))
    batch = torch.randn(4, 2).chunk(world.size)[world.rank].to(world.device)
    (model.module if bypass else model)(batch).mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()

def test_it(run_ranks):
    options = {"backend": HOST, "rules": "nccl,replicas"}
    run_ranks.record(2, train, **options).assert_trains_like(run_ranks.record(1, train))
    with pytest.raises(RankFailure, match="drifted"):
        run_ranks(2, train, True, **options)
"""
    )
    assert "1 passed" in c10d_test(tmp_path, module="pytest")
