import ctypes
import logging
import os
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from pytest_c10d import MultiProcessTestCase, RankCrash, RankHang

pytestmark = pytest.mark.ranks(2, timeout=60)


def segfault():
    import faulthandler

    # On Windows a raised SIGSEGV only exits with 3, and ctypes catches a real one.
    (faulthandler._read_null if os.name == "nt" else faulthandler._sigsegv)()


def test_all_pass(world):
    tensor = torch.tensor([world.rank + 1.0], device=world.device)
    dist.all_reduce(tensor)
    assert tensor.item() == 3


def test_one_asserts(world):
    answer = 41 + 1 - world.rank
    assert answer == 42
    dist.barrier()


def test_one_calls_fail(world):
    if world.rank == 1:
        pytest.fail("not today")


def test_one_segfaults(world):
    if world.rank == 1:
        print("last words")
        logging.warning("last record")
        segfault()
    dist.barrier()


def test_one_is_killed(world):
    if world.rank == 1:
        psutil.Process().kill()


def test_one_exits_with_zero(world):
    if world.rank == 1:
        os._exit(0)


def test_one_calls_sys_exit(world):
    if world.rank == 1:
        sys.exit(0)


def test_peer_sleeps(world):
    if world.rank == 1:
        print(f"failed at {time.time()}")
        raise ValueError("early")
    while True:
        print(f"alive at {time.time()}")
        time.sleep(0.05)


@pytest.mark.ranks(3)
def test_several_fail_alike(world):
    dist.barrier()
    if world.rank != 1:
        raise KeyError("the same")


def test_all_skip():
    pytest.skip("nothing to see")


def test_one_skips(world):
    if world.rank == 1:
        pytest.skip("only me")


@pytest.mark.xfail(raises=ValueError, reason="as foretold")
def test_xfail_on_one_rank(world):
    if world.rank == 1:
        raise ValueError
    dist.barrier()


@pytest.mark.xfail(raises=ValueError)
def test_xfail_with_another_error(world):
    raise ValueError if world.rank == 0 else KeyError


@pytest.mark.xfail(strict=True, reason="stale")
def test_xfail_strict_passes():
    pass


@pytest.mark.xfail
def test_xfail_crashes(world):
    if world.rank == 1:
        os._exit(3)


@pytest.mark.xfail(raises=RankCrash)
def test_xfail_expects_a_crash(world):
    if world.rank == 1:
        os._exit(3)


@pytest.mark.ranks(timeout=1)
@pytest.mark.xfail(raises=RankHang)
def test_xfail_expects_a_hang():
    time.sleep(600)


@pytest.mark.ranks(timeout=2)
@pytest.mark.xfail
def test_deadline_in_call(world):
    if world.rank == 0:
        dist.barrier()
    # PyDLL keeps the GIL, so no Python thread or handler could report this rank's stack.
    if sys.platform == "win32":
        ctypes.PyDLL("kernel32").Sleep(600_000)
    while True:
        ctypes.PyDLL(None).sleep(600)


@pytest.fixture
def slow_setup(world):
    time.sleep(600 * world.rank)


@pytest.mark.ranks(timeout=2)
def test_deadline_in_setup(slow_setup):
    pass


@pytest.fixture
def slow_teardown(world):
    yield
    time.sleep(600 * world.rank)


@pytest.mark.ranks(timeout=2)
def test_deadline_in_teardown(slow_teardown):
    pass


@pytest.fixture
def bad_teardown(world):
    yield
    assert world.rank == 0


def test_teardown_fails(bad_teardown):
    pass


@pytest.fixture
def cleans_up(world):
    yield
    print(f"rank {world.rank} cleaned up")


@pytest.fixture
def bad_setup(world, cleans_up):
    assert world.rank == 0


def test_setup_fails(bad_setup):
    print("the body ran")


class TestInUnittestStyle(MultiProcessTestCase):
    backend = "gloo"

    def test_unittest_fails_on_one(self):
        self.assertEqual(self.rank, 0)


def test_passes_after_all_that(world):
    tensor = torch.tensor([world.rank + 1.0])
    dist.all_reduce(tensor)
    assert tensor.item() == 3
