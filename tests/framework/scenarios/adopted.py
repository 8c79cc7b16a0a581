"""Written for torch's harness, with no thought of this one."""

import os
import signal
import sys
import unittest
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.common_distributed import TEST_SKIPS, MultiProcessTestCase
from torch.testing._internal.common_utils import SEED
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms


class TestPlain(MultiProcessTestCase):
    @property
    def world_size(self):
        return "2"

    def setUp(self):
        super().setUp()
        os.environ["SET_UP_IN"] = str(os.getpid())
        with open("diary", "a") as diary:
            diary.write(f"setUp {self._testMethodName}\n")
        function = getattr(self, self._testMethodName).__wrapped__
        if self._testMethodName.endswith("expected_exit"):
            self.special_return_code_checks = {function: 7}
        self._spawn_processes()

    def tearDown(self):
        with open("diary", "a") as diary:
            diary.write(f"tearDown {self._testMethodName}\n")
        super().tearDown()

    def join(self):
        store = dist.FileStore(self.file_name, 2)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)

    def test_passes(self):
        self.join()
        self.assertNotEqual(os.environ["SET_UP_IN"], str(os.getpid()))
        self.assertEqual(torch.initial_seed(), SEED or 1234)
        tensor = torch.ones(1)
        dist.all_reduce(tensor)
        self.assertEqual(tensor.item(), 2)

    def test_raises(self):
        print("said before")
        self.assertEqual(self.rank, 0)

    def test_killed(self):
        if self.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def test_pytest_fail(self):
        if self.rank == 1:
            pytest.fail("not today")

    def test_deadlock(self):
        self.join()
        dist.recv(torch.ones(1), 1 - self.rank)

    def test_skip_with_reason(self):
        self.skipTest("the moon is full")

    def test_skip_by_code(self):
        sys.exit(TEST_SKIPS["no_cuda"].exit_code)

    @pytest.mark.filterwarnings("error")
    def test_warns(self):
        warnings.warn("torch's processes never see pytest's filters", FutureWarning, stacklevel=1)

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.fail()

    def test_expected_exit(self):
        os._exit(7)


class TestOwnJoining(MultiProcessTestCase):
    def _join_processes(self, fn):
        self.assertEqual(self.processes, [])

    def test_stays_with_torch(self):
        raise AssertionError("only a rank would run this")


class TestDTensor(DTensorTestBase):
    @property
    def world_size(self):
        return 2

    @property
    def device_type(self):
        return "cpu"

    @with_comms
    def test_shards(self):
        whole = torch.arange(5.0)
        sharded = distribute_tensor(whole, self.build_device_mesh(), [Shard(0)])
        self.assertEqual(sharded.full_tensor(), whole)
