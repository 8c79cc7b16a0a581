"""Faults that need two conditions at once. Those with a link are modelled on a public report."""

import functools
import weakref

import pytest
import torch
import torch.distributed as dist
from c10d_reference import ReferenceGroup

from pytest_c10d.common import AbstractCommTest

caught_by = functools.partial(pytest.mark.caught_by, AbstractCommTest)
# Eight ranks take most of a second to start.
on_eight_ranks = pytest.mark.exhaustive


def as_raw_memory(tensor):
    return tensor.as_strided([tensor.numel()], [1]).view(tensor.shape)


@caught_by("test_pairs_with_layout[2-all_gather-channels_last]")
class ScramblesChannelsLast(ReferenceGroup):
    def allgather(self, outputs, inputs, opts):
        [tensor] = inputs
        if tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
            tensor = as_raw_memory(tensor)
        return super().allgather(outputs, [tensor], opts)


@caught_by("test_pairs_with_uneven_pieces[2-reduce_scatter]")
class UnevenFloat64IsZero(ReferenceGroup):
    def reduce_scatter(self, outputs, inputs, opts):
        [pieces] = inputs
        if pieces[0].dtype == torch.float64 and len({piece.numel() for piece in pieces}) > 1:
            pieces = list(map(torch.zeros_like, pieces))
        return super().reduce_scatter(outputs, [pieces], opts)


@caught_by("test_repeated_with_one_change[3-broadcast]")
class PlanIsCachedWithoutItsRoot(ReferenceGroup):
    last = None

    def broadcast(self, tensors, opts):
        key = (tensors[0].data_ptr(), tensors[0].shape, tensors[0].dtype)
        if self.last and self.last[0] == key:
            opts.rootRank = self.last[1]
        # The tensor is kept, or some rank's next one might get its address by chance.
        self.last = (key, opts.rootRank, tensors[0].untyped_storage())
        return super().broadcast(tensors, opts)


@caught_by("test_pairs[2-all_reduce]")
class SmallAveragesAreDividedTwice(ReferenceGroup):
    """https://github.com/intel/torch-xpu-ops/issues/3020"""

    def combine(self, parts, op):
        total = super().combine(parts, op)
        if op == "AVG" and total.nbytes <= 512:
            return super().combine([total, *[torch.zeros_like(total)] * (len(parts) - 1)], op)
        return total


@caught_by("test_pairs[2-all_reduce]")
class MaxOfInt64IsUnsigned(ReferenceGroup):
    """https://github.com/intel/torch-xpu-ops/issues/3059"""

    def combine(self, parts, op):
        if op == "MAX" and parts[0].dtype == torch.int64:
            return super().combine([part ^ -(2**63) for part in parts], op) ^ -(2**63)
        return super().combine(parts, op)


@caught_by("test_collective[1-reduce]")
class ReduceOnOneRankGivesZeros(ReferenceGroup):
    """https://github.com/Xilinx/ACCL/issues/58"""

    def reduce(self, tensors, opts):
        if self.size() == 1:
            tensors[0].data.copy_(torch.zeros_like(tensors[0]))
        return super().reduce(tensors, opts)


@caught_by("test_pairs_with_layout[2-gather-transposed]")
class GatherReadsRawMemory(ReferenceGroup):
    """https://github.com/pytorch/pytorch/issues/159548"""

    def gather(self, outputs, inputs, opts):
        return super().gather(outputs, [as_raw_memory(inputs[0])], opts)


@caught_by("test_pairs_with_layout[2-reduce_scatter_single-transposed]")
class CoalescedReduceScatterReadsRawMemory(ReferenceGroup):
    """https://github.com/pytorch/pytorch/issues/130251"""

    def reduce_scatter_single(self, output, tensor, opts):
        return super().reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs, inputs, opts):
        return super().reduce_scatter_single_coalesced(outputs, [*map(as_raw_memory, inputs)], opts)


@caught_by("test_pairs[2-batch_isend_irecv]")
class LongBatchOverflowsItsQueue(ReferenceGroup):
    """https://github.com/pytorch/pytorch/issues/174288, with lost data in place of the hang."""

    pending = 0

    def recv(self, tensors, peer, tag):
        self.pending += 1
        work = super().recv([tensors[0].clone()] if self.pending > 256 else tensors, peer, tag)
        alive = weakref.ref(work)

        def wait(*timeout):
            self.pending = 0
            return type(alive()).wait(alive(), *timeout)

        work.wait = wait
        return work


@on_eight_ranks
@caught_by("test_pairs[8-all_reduce]")
class MiddleSizesLoseTheirTailOnEightRanks(ReferenceGroup):
    """https://github.com/ROCm/rccl/issues/1556"""

    def combine(self, parts, op):
        total = super().combine(parts, op).clone()
        if len(parts) == 8 and 2**16 <= total.nbytes < 2**20 and total.nbytes % 128:
            total.view(-1)[-1] = parts[0].reshape(-1)[-1]
        return total


@on_eight_ranks
@caught_by("test_pairs[8-all_reduce]")
class Float8SkipsTheEighthRank(ReferenceGroup):
    """https://github.com/ROCm/rccl/issues/1888"""

    def combine(self, parts, op):
        is_float8 = parts[0].is_floating_point() and parts[0].element_size() == 1
        return super().combine(parts[:7] if is_float8 and op == "SUM" else parts, op)


@caught_by("test_pairs_with_coalescing[2-broadcast-device_coalescing]")
class DeviceCoalescingGivesNoHandle(ReferenceGroup):
    """https://github.com/pytorch/pytorch/issues/122807"""

    def _end_coalescing(self, device):
        self._batch = None


@caught_by("test_pairs_with_coalescing[2-reduce-device_coalescing]", kind="error")
class ReduceCannotBeCoalesced(ReferenceGroup):
    """https://github.com/pytorch/pytorch/issues/104168"""

    def reduce(self, tensors, opts):
        if self._batch is not None:
            raise dist.DistBackendError("invalid usage")
        return super().reduce(tensors, opts)
