"""What other ranks do after one has failed. The name of each test says how it must end."""

import contextlib
import dataclasses
import os
import queue
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import GLOO, KnownFailure, MultiProcessTestCase, RankCrash, RankHang

pytestmark = pytest.mark.ranks(2, timeout=100)
expects_key_error = pytest.mark.xfail(raises=KeyError, strict=True)
LATE = 3
FLAWED = dataclasses.replace(GLOO, known_failures=[KnownFailure("test_*_known_*", "a defect")])


def fail_on_rank_0(world):
    if world.rank == 0:
        raise KeyError("known")


def wait_in_ddp(world):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    fail_on_rank_0(world)
    model(torch.ones(1, 1)).sum().backward()


def wait_beside_a_thread(world):
    threading.Thread(target=queue.Queue().get, daemon=True).start()
    fail_on_rank_0(world)
    dist.barrier()


def poll(world):
    fail_on_rank_0(world)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    work.wait()


WAITS = {
    "barrier": lambda world: (fail_on_rank_0(world), dist.barrier()),
    "recv": lambda world: (fail_on_rank_0(world), dist.recv(torch.ones(1), 0)),
    "store": lambda world: (fail_on_rank_0(world), world.store.get("never")),
    "new_group": lambda world: (fail_on_rank_0(world), dist.new_group()),
    "ddp": wait_in_ddp,
    "thread": wait_beside_a_thread,
}
if sys.platform == "linux":
    # Only a broken connection frees this one, and libuv, gloo's transport elsewhere, breaks none.
    WAITS["poll"] = poll


@pytest.fixture
def meets_in_teardown(world):
    yield
    print(f"rank {world.rank} tore down")
    dist.barrier()


@pytest.fixture
def bad_teardown_on_rank_1(world):
    yield
    assert world.rank == 0, "the real bug"


@expects_key_error
@pytest.mark.parametrize("wait", WAITS)
def test_xfailed_peer_waits(world, meets_in_teardown, wait):
    WAITS[wait](world)


@expects_key_error
@pytest.mark.ranks(3)
def test_xfailed_peer_waits_through_another(world):
    fail_on_rank_0(world)
    dist.recv(torch.ones(1), world.rank - 1)


@expects_key_error
def test_xfailed_peer_waits_in_an_except_block(world):
    try:
        int("handled")
    except ValueError:
        WAITS["store"](world)


@expects_key_error
@pytest.mark.parametrize("wait", ["barrier", "store"])
def test_failed_teardown_of_a_waiting_peer(world, bad_teardown_on_rank_1, wait):
    WAITS[wait](world)


def test_failed_late_after_imperative_xfail(world):
    if world.rank == 0:
        pytest.xfail("known")
    time.sleep(LATE)
    raise ValueError("the real bug")


@pytest.mark.xfail(raises=RankCrash)
def test_failed_late_after_an_expected_crash(world):
    if world.rank == 0:
        os._exit(3)
    time.sleep(LATE)
    raise ValueError("the real bug")


@pytest.mark.ranks(backend=FLAWED)
def test_failed_late_after_a_known_failure(world):
    assert world.rank == 1
    time.sleep(LATE)
    raise ValueError("the real bug")


@pytest.mark.ranks(backend=FLAWED)
def test_failed_teardown_after_a_known_failure(world, bad_teardown_on_rank_1):
    assert world.rank == 1


@expects_key_error
def test_failed_by_its_own_broken_pipe(world):
    fail_on_rank_0(world)
    raise RuntimeError("the real bug: Connection reset by peer")


@expects_key_error
def test_failed_after_a_wait_that_timed_out(world):
    fail_on_rank_0(world)
    with pytest.raises(RuntimeError):
        world.store.wait(["never"], timedelta(seconds=LATE))
    raise ValueError("the real bug")


@expects_key_error
@pytest.mark.parametrize("wait", ["barrier", "store"])
def test_failed_on_its_way_into_a_wait(world, wait):
    fail_on_rank_0(world)
    try:
        raise ValueError("the real bug")
    finally:
        dist.barrier() if wait == "barrier" else world.store.get("never")


@pytest.mark.xfail(raises=RankHang)
def test_failed_before_a_deadlock_in_finally(world):
    try:
        assert world.rank == 0, "the real bug"
        dist.all_reduce(torch.ones(1))
    finally:
        dist.barrier()


@contextlib.contextmanager
def never_leaves():
    try:
        yield
    finally:
        time.sleep(600)


@pytest.mark.ranks(timeout=2)
def test_failed_before_a_hang_in_exit():
    with never_leaves():
        raise ValueError("the real bug")


class TestUnittest(MultiProcessTestCase):
    backend = "gloo"

    def tearDown(self):
        dist.barrier()

    def test_failed_before_a_deadlock_in_tear_down(self):
        self.assertEqual(self.rank, 0, "the real bug")
        dist.all_reduce(torch.ones(1))

    def test_failed_late_after_a_subtest(self):
        with self.subTest():
            if self.rank == 0:
                pytest.xfail("known")
        time.sleep(LATE * self.rank)
        self.assertEqual(self.rank, 0, "the real bug")


@expects_key_error
@pytest.mark.ranks(timeout=4)
def test_peer_hangs(world):
    fail_on_rank_0(world)
    time.sleep(600)


@expects_key_error
@pytest.mark.ranks(3)
def test_peers_deadlock_by_themselves(world):
    fail_on_rank_0(world)
    dist.recv(torch.ones(1), 3 - world.rank)


def test_two_unrelated_failures(world):
    time.sleep(1.2 * world.rank)
    raise ValueError("the second bug") if world.rank else KeyError("the first bug")


def test_huge_message(world):
    raise ValueError("head" + ("x" * 100 + "\n") * 20_000 + "y" * 2_000_000 + "tail")
