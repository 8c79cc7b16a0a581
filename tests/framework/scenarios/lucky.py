"""Tests that pass by luck, each with its corrected twin, and tests that must never fail."""

import asyncio
import datetime
import os
import sys
import threading
import time
import unittest
from time import monotonic

import pytest
import torch
import torch.distributed as dist

twins = pytest.mark.parametrize("is_right", [False, True], ids=["wrong", "right"])
two_ranks = pytest.mark.ranks(2)


def reduce():
    dist.all_reduce(torch.ones(1))


def write_then_read(folder, is_right, writer=0):
    if dist.get_rank() == writer:
        (folder / "weights").write_text("saved")
    if is_right:
        dist.barrier()
    time.sleep(0.1)
    return (folder / "weights").exists()


@twins
@two_ranks
def test_read_at_the_start(world, is_right):
    assert write_then_read(world.shared_dir, is_right)


@twins
@pytest.mark.ranks(3)
def test_read_after_a_call(world, is_right):
    reduce()
    dist.broadcast(torch.ones(1), 0)
    dist.all_gather_object([None] * 3, 1)
    assert write_then_read(world.shared_dir, is_right, writer=2)
    dist.barrier()


@twins
@two_ranks
@pytest.mark.parametrize(
    "clock",
    [lambda: time.time(), lambda: monotonic(), lambda: datetime.datetime.now().timestamp()],
    ids=["time", "imported", "datetime"],
)
def test_own_clock(world, clock, is_right):
    saved = clock()
    for _ in range(3):
        reduce()
        is_due = torch.tensor(clock() - saved > 1800)
        if is_right:
            dist.broadcast(is_due, 0)
        if is_due:
            dist.barrier()
            saved = clock()


@twins
@two_ranks
def test_threads_share_a_group(world, is_right):
    group = world.new_group() if is_right else None

    def log():
        time.sleep(0.1)
        dist.broadcast(torch.ones(1), 0, group)

    thread = threading.Thread(target=log, name="logger")
    thread.start()
    reduce()
    thread.join()


@twins
@two_ranks
def test_first_draw(world, is_right):
    """It holds for the first run's seeds, whatever they are."""
    drawn = str(1 if is_right else (torch.rand(1).item(), hash("text")))
    with open(f"drawn-{is_right}-{world.rank}", "a+") as file:
        print(drawn, file=file)
        file.seek(0)
        assert file.readline().strip() == drawn


@twins
def test_a_functions_result(run_ranks, tmp_path, is_right):
    assert run_ranks(2, lambda world: write_then_read(tmp_path, is_right)) == [True, True]


@twins
def test_script(run_ranks, is_right):
    run_ranks.script(2, __file__, int(is_right))


def spawned(rank, folder, is_right):
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    assert write_then_read(folder, is_right)
    dist.barrier()
    dist.destroy_process_group()


@twins
def test_adopted(tmp_path, is_right):
    torch.multiprocessing.spawn(spawned, (tmp_path, is_right), 2)


class TestInnocent:
    @pytest.mark.ranks(2, timeout=2)
    def test_polls_until_a_deadline(self, world):
        give_up = time.monotonic() + 10
        reduce()
        if world.rank == 0:
            (world.shared_dir / "ready").touch()
        while not (world.shared_dir / "ready").exists():
            assert time.monotonic() < give_up
            time.sleep(0.01)
        dist.barrier()

    @two_ranks
    def test_short_timeout_beside_long_work(self, world):
        time.sleep(0.9)
        dist.all_reduce(torch.ones(1), async_op=True).wait(datetime.timedelta(seconds=0.8))

    @two_ranks
    def test_pythons_timeouts_keep_real_time(self, world):
        async def main():
            reduce()
            await asyncio.sleep(0)

        asyncio.run(asyncio.wait_for(main(), 30))
        dist.barrier()

    @two_ranks
    def test_measures_its_own_time(self, world):
        began = time.perf_counter()
        reduce()
        assert time.perf_counter() - began < 60
        dist.barrier()

    @pytest.mark.ranks(3)
    def test_passes_a_token(self, world, record_property):
        record_property("once", 1)
        print("once")
        token = torch.zeros(1)
        if world.rank:
            dist.recv(token, world.rank - 1)
        if world.rank < 2:
            dist.send(token + 1, world.rank + 1)
        assert token == world.rank


def test_cannot_be_rerun(run_ranks):
    os.mkdir("made once")
    run_ranks(2, lambda world: None)


@pytest.mark.ranks(2, shake=False)
def test_opts_out(world):
    assert write_then_read(world.shared_dir, is_right=False)


class TestAsAUnittest(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def keep(self, run_ranks):
        self.run_ranks = run_ranks

    def test_in_a_unittest(self):
        self.assertEqual(self.run_ranks(2, lambda world: world.rank), [0, 1])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    give_up = time.time() + 30
    for _ in range(3):
        reduce()
        if sys.argv[1] == "0" and time.time() > give_up:
            break
    dist.destroy_process_group()
