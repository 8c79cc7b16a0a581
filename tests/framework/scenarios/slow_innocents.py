"""Correct programs that stand still for longer than any suspicion lasts."""

import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from pytest_c10d import Backend

SECONDS = 2


class SlowToConnect(dist.ProcessGroup):
    """It connects inside its first call, as lazy NCCL does."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.inner, self.delay = dist.ProcessGroupGloo(store, rank, size, timeout), SECONDS

    def getBackendName(self):
        return "slow"

    def connected(self):
        time.sleep(self.delay)
        self.delay = 0
        return self.inner

    def allreduce(self, tensors, options):
        return self.connected().allreduce(tensors, options)

    def send(self, tensors, peer, tag):
        return self.connected().send(tensors, peer, tag)

    def recv(self, tensors, peer, tag):
        return self.connected().recv(tensors, peer, tag)


def register():
    dist.Backend.register_backend("slow", SlowToConnect, devices=["cpu"])


slow = pytest.mark.ranks(2, backend=Backend("slow", setup=register))


@slow
def test_connecting_in_a_transfer(world):
    got, peer = torch.zeros(4), 1 - world.rank
    for work in [dist.irecv(got, peer), dist.isend(torch.ones(4), peer)]:
        work.wait()
    assert got.sum() == 4


@slow
def test_connecting_in_an_async_collective(world):
    if world.rank == 1:
        dist.group.WORLD.delay = 0
        dist.recv(torch.ones(1), 0)
    work = dist.all_reduce(total := torch.ones(1), async_op=True)
    if world.rank == 0:
        dist.send(torch.ones(1), 1)
    work.wait()
    assert total.item() == 2


@pytest.mark.skipif(sys.platform == "win32", reason="a named pipe stands for the slow disk")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("zipped", [False, True], ids=["in_python", "in_cpp"])
def test_saving_to_a_slow_disk_with_a_collective_open(world, tmp_path, zipped):
    metrics = dist.new_group()
    if world.rank == 0:
        dist.barrier()
    total = functional.all_reduce(torch.ones(2), "sum", metrics)
    if world.rank == 1:
        os.mkfifo(disk := tmp_path / "slow")
        with subprocess.Popen(["sh", "-c", f"sleep {SECONDS}; cat '{disk}' > /dev/null"]):
            torch.save({"step": 1}, disk, _use_new_zipfile_serialization=zipped)
        dist.barrier()
    assert total.tolist() == [2, 2]
