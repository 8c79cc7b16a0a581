"""Every test here passes, though it takes away what a runner might use."""

import contextlib
import threading
import time
from unittest import mock

import freezegun
import pytest
import torch
import torch.distributed as dist

TARGETS = (
    *("time.sleep", "time.monotonic", "time.process_time", "time.time", "builtins.open"),
    *("os.stat", "os.mkdir", "os.read", "os.write", "os.getpid", "os._exit", "os.unlink"),
    *("threading.enumerate", "gc.isenabled", "torch.cuda.is_initialized"),
)


def work_a_while(world):
    """Long enough for several samples of a running rank, and of a waiting one."""
    threading.Event().wait(0.2 + 0.3 * world.rank)
    dist.all_reduce(torch.ones(1))
    return world.shared_dir


@pytest.mark.ranks(2)
def test_no_mock_is_called(world):
    with contextlib.ExitStack() as stack:
        mocks = {target: stack.enter_context(mock.patch(target)) for target in TARGETS}
        work_a_while(world)
    assert [target for target, patched in mocks.items() if patched.called] == []


@pytest.mark.ranks(2)
def test_a_ticking_clock_is_the_tests_alone(world):
    with freezegun.freeze_time("2020-01-01", auto_tick_seconds=1):
        before = time.monotonic()
        work_a_while(world)
        assert time.monotonic() - before <= 1


class TestInPytestsOwnProcess:
    """An unmarked test sets the class's fixture up there, and it stays for the ranked one."""

    @pytest.fixture(scope="class")
    @classmethod
    def clock(cls):
        with mock.patch("time.monotonic", return_value=0.0) as patched:
            yield patched

    def test_before(self, clock):
        pass

    @pytest.mark.ranks(2)
    def test_ranked(self, world):
        work_a_while(world)

    def test_after(self, clock):
        clock.assert_not_called()
