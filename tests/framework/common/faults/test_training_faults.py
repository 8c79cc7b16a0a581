"""Faults that show in DDP's gradients and in what a mesh connects."""

import functools

import pytest
import torch
import torch.distributed as dist
from c10d_reference import ReferenceGroup

from pytest_c10d.common import AbstractDeviceMeshTest, AbstractDistributedDataParallelTest

caught_by_ddp = functools.partial(pytest.mark.caught_by, AbstractDistributedDataParallelTest)
caught_by_mesh = functools.partial(pytest.mark.caught_by, AbstractDeviceMeshTest)


# Gradients.


@caught_by_ddp("test_ddp_matches_single_process[2]")
class SumsInHalfPrecision(ReferenceGroup):
    def combine(self, parts, op):
        return super().combine(
            [p.half().float() if p.is_floating_point() else p for p in parts], op
        )


@caught_by_ddp("test_ddp_matches_single_process[3]")
class FutureHoldsTheLocalGradient(ReferenceGroup):
    def allreduce(self, tensors, opts):
        local = [tensors[0].clone()]
        work = super().allreduce(tensors, opts)
        work.result = lambda: local
        return work


@caught_by_ddp("test_ddp_late_rank[3]")
class FutureDoesNotWaitForASlowRank(ReferenceGroup):
    def allreduce(self, tensors, opts):
        work, future = super().allreduce(tensors, opts), torch.futures.Future()
        work._done.wait(0.02)
        future.set_result(tensors)
        work.get_future = lambda: future
        return work


@caught_by_ddp("test_ddp_replicas_stay_identical[3]")
class EachRankAddsInItsOwnOrder(ReferenceGroup):
    def combine(self, parts, op):
        return sum([*parts[self.rank() :], *parts[: self.rank()]])


@caught_by_ddp("test_ddp_large_buckets[3]")
class LeavesTheTailOfALargeBucket(ReferenceGroup):
    def combine(self, parts, op):
        total, chunk = super().combine(parts, op), 2**16
        if len(total) > chunk:
            done = len(total) // chunk * chunk
            total[done:] = parts[self.rank()][done:]
        return total


@caught_by_ddp("test_ddp_unused_parameters[3]")
class LeavesIntegersUnreduced(ReferenceGroup):
    def combine(self, parts, op):
        return super().combine(parts, op) if parts[0].is_floating_point() else parts[self.rank()]


@caught_by_ddp("test_ddp_buffers_follow_rank_0[3]")
class BroadcastsIntegersAsDoubles(ReferenceGroup):
    def write(self, output, value):
        super().write(output, value.double().to(value.dtype))


@caught_by_ddp("test_ddp_join[3-all_ranks]")
class ReusesTheLastBufferForZeros(ReferenceGroup):
    def combine(self, parts, op):
        is_gradient = parts[0].is_floating_point() and parts[0].numel() > 1
        present = [part for part in parts if part.any()]
        if is_gradient and present:
            parts = present + present[-1:] * (len(parts) - len(present))
        return super().combine(parts, op)


@caught_by_ddp("test_ddp_in_subgroups[4]")
class ScalesBySizeOfTheWorld(ReferenceGroup):
    def combine(self, parts, op):
        return super().combine(parts, op) * self.size() / dist.get_world_size()


# Meshes.


@caught_by_mesh("test_mesh_from_group_3d[8]")
class TakesMembersForConsecutive(ReferenceGroup):
    def broadcast(self, tensors, opts):
        members = dist.get_process_group_ranks(self)
        opts.rootRank = (members[opts.rootRank] - members[0]) % self.size()
        return super().broadcast(tensors, opts)


@caught_by_mesh("test_mesh_dtensor_redistribute[4-2d]")
class GathersItsOwnShardFirst(ReferenceGroup):
    def exchange(self, call, tensors, opts):
        everyone = super().exchange(call, tensors, opts)
        first = self.rank() if call.startswith("all_gather_single") else 0
        return everyone[first:] + everyone[:first]


@caught_by_mesh("test_mesh_hybrid_sharded_training[4]")
class AveragesOverTheWorld(ReferenceGroup):
    def combine(self, parts, op):
        total = super().combine(parts, op)
        return total * self.size() / dist.get_world_size() if op == "AVG" else total
