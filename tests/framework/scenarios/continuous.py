"""Written for torch's MultiProcContinuousTest."""

import os
import unittest

import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcContinuousTest, skip_if_lt_x_gpu


class Base(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls, *device_type):
        return "gloo"

    def note(self):
        tensor = torch.ones(1)
        dist.all_reduce(tensor, group=self.pg)
        self.assertEqual(tensor.item(), self.world_size)
        if self.rank == 0:
            with open("kept", "a") as diary:
                diary.write(f"{os.getpid()} {id(self.pg)}\n")


class TestFirst(Base):
    def test_a_first(self):
        self.note()

    @skip_if_lt_x_gpu(8)
    def test_b_skips(self):
        pass

    def test_c_shares(self):
        self.note()

    def test_d_one_rank_fails(self):
        self.assertEqual(self.rank, 0, "the second rank")
        dist.barrier()

    def test_e_still_runs(self):
        self.note()

    @unittest.expectedFailure
    def test_f_expected(self):
        self.fail()

    def test_g_breaks_a_rule(self):
        dist.all_reduce(torch.tensor([1]), dist.ReduceOp.BOR)


class TestSecond(Base):
    world_size = 3

    def test_h_has_its_own(self):
        self.note()
