"""Faults that put data on the wrong rank, in the wrong slot or at the wrong address."""

import functools

import pytest
import torch
import torch.distributed as dist
from c10d_reference import ReferenceGroup

from pytest_c10d.common import AbstractCommTest

caught_by = functools.partial(pytest.mark.caught_by, AbstractCommTest)


# Roots and ranks.


@caught_by("test_collective[3-broadcast]")
class RootIsABit(ReferenceGroup):
    def broadcast(self, tensors, opts):
        opts.rootRank = int(opts.rootRank != 0)
        return super().broadcast(tensors, opts)


@caught_by("test_collective[3-reduce]")
class ReduceTreeRotatesTheWrongWay(ReferenceGroup):
    def reduce(self, tensors, opts):
        opts.rootRank = -opts.rootRank % self.size()
        return super().reduce(tensors, opts)


@caught_by("test_collective[2-scatter]")
class ScatterCountsFromTheRoot(ReferenceGroup):
    def scatter(self, outputs, inputs, opts):
        rotated = [pieces[opts.rootRank :] + pieces[: opts.rootRank] for pieces in inputs]
        return super().scatter(outputs, rotated, opts)


@caught_by("test_reduce_op_counts_every_rank[3-all_reduce-MAX]")
class HalvingDropsTheOddRank(ReferenceGroup):
    def combine(self, parts, op):
        return super().combine(parts[: 2 ** (len(parts).bit_length() - 1)], op)


@caught_by("test_collectives_on_seven_ranks[7]")
class TreeOfTwoLevels(ReferenceGroup):
    def combine(self, parts, op):
        return super().combine(parts[:4], op)


@caught_by("test_collective[1-all_gather_single]")
class AloneMeansNothingToDo(ReferenceGroup):
    def all_gather_single(self, output, tensor, opts):
        if self.size() == 1:
            return self.submit(lambda: None, [output])
        return super().all_gather_single(output, tensor, opts)


@caught_by("test_bad_root[2-broadcast]")
class RootWrapsAround(ReferenceGroup):
    def broadcast(self, tensors, opts):
        opts.rootRank %= self.size()
        return super().broadcast(tensors, opts)


# Subgroups.


@caught_by("test_avg_in_subgroup[3-all_reduce]")
class AverageOverTheWorld(ReferenceGroup):
    def combine(self, parts, op):
        if op == "AVG":
            return super().combine(parts, "SUM") / dist.get_world_size()
        return super().combine(parts, op)


@caught_by("test_in_subgroup[4-reduce_scatter_single]")
class ChunkOfTheGlobalRank(ReferenceGroup):
    def reduce_scatter_single(self, output, tensor, opts):
        def job():
            everyone = self.exchange("reduce_scatter", [tensor], opts)
            total = self.combine([theirs[0] for theirs in everyone], "SUM")
            self.write(output, total.chunk(self.size())[dist.get_rank() % self.size()])

        return self.submit(job, [output])


@caught_by("test_in_subgroup[4-broadcast]")
class RootTranslatedTwice(ReferenceGroup):
    def broadcast(self, tensors, opts):
        members = dist.get_process_group_ranks(self)
        if opts.rootRank in members:
            opts.rootRank = members.index(opts.rootRank)
        return super().broadcast(tensors, opts)


@caught_by("test_send_stays_in_its_group[2]")
class GroupsShareAMailbox(ReferenceGroup):
    def send(self, *arguments):
        return ReferenceGroup.send(dist.group.WORLD, *arguments)

    def recv(self, *arguments):
        return ReferenceGroup.recv(dist.group.WORLD, *arguments)


# The order of slots and elements.


@caught_by("test_collective[3-gather]")
class GatherFillsInOrderOfArrival(ReferenceGroup):
    """The root's own piece is always the first to arrive."""

    def gather(self, outputs, inputs, opts):
        slots = [row[1 : opts.rootRank + 1] + row[:1] + row[opts.rootRank + 1 :] for row in outputs]
        return super().gather(slots, inputs, opts)


@caught_by("test_collective[4-all_gather]")
class DoublingLeavesBitReversedOrder(ReferenceGroup):
    def allgather(self, outputs, inputs, opts):
        if self.size() == 4:
            outputs = [[outputs[0][slot] for slot in (0, 2, 1, 3)]]
        return super().allgather(outputs, inputs, opts)


@caught_by("test_contiguous[3-all_gather_single]")
class JoinsAlongTheLastDimension(ReferenceGroup):
    def all_gather_single(self, output, tensor, opts):
        def job():
            everyone = self.exchange("all_gather", [tensor], opts)
            self.write(output, torch.cat([theirs[0] for theirs in everyone], dim=-1))

        return self.submit(job, [output])


@caught_by("test_collective[2-all_reduce_coalesced]")
class PacksBySizeUnpacksInOrder(ReferenceGroup):
    def allreduce_coalesced(self, tensors, opts):
        def job():
            packed = torch.cat(sorted(tensors, key=len))
            everyone = self.exchange("all_reduce", [packed], opts)
            total = self.combine([theirs[0] for theirs in everyone], "SUM")
            for tensor, part in zip(tensors, total.split([*map(len, tensors)]), strict=True):
                self.write(tensor, part)

        return self.submit(job, tensors)


@caught_by("test_uneven[3-all_to_all_single]")
class SplitsPackedLargestFirst(ReferenceGroup):
    def all_to_all_single(self, output, tensor, output_splits, input_splits, opts):
        def job():
            sent = tensor.split(input_splits or len(tensor) // self.size())
            everyone = self.exchange("all_to_all", sent, opts)
            pieces = [theirs[self.rank()] for theirs in everyone]
            self.write(output, torch.cat(sorted(pieces, key=len, reverse=True)))

        return self.submit(job, [output])


@caught_by("test_transposed[2-all_gather]")
class SendsInMemoryOrder(ReferenceGroup):
    def exchange(self, call, tensors, opts):
        return super().exchange(call, [t.as_strided([t.numel()], [1]) for t in tensors], opts)


# Lengths and chunks.


class _WritesAPrefix(ReferenceGroup):
    def write(self, output, value):
        count = self.written(output)
        super().write(output.view(-1)[:count], value.reshape(-1)[:count])


@caught_by("test_collective[3-all_reduce]")
class RingDropsTheRemainder(_WritesAPrefix):
    def written(self, output):
        return output.numel() - (output.numel() % self.size() if output.numel() > 2048 else 0)


@caught_by("test_collective[2-broadcast]")
class LengthIs16Bits(_WritesAPrefix):
    def written(self, output):
        return output.numel() % 2**16


@caught_by("test_large[3-broadcast]")
class LastChunkLostIfFull(_WritesAPrefix):
    def written(self, output):
        chunk = 2**20 // output.element_size()
        return output.numel() - (chunk if output.numel() % chunk == 0 else 0)


@caught_by("test_very_large[2-send]")
class StagingBufferOf4MiB(_WritesAPrefix):
    def written(self, output):
        return 2**22 // output.element_size()


@caught_by("test_zero_dim[2-all_reduce]")
class ScalarTakenForEmpty(_WritesAPrefix):
    def written(self, output):
        return output.numel() if output.dim() else 0


@caught_by("test_empty[3-all_reduce]", kind="error")
class DividesByTheLength(ReferenceGroup):
    def allreduce(self, tensors, opts):
        self.chunks_per_element = self.size() / tensors[0].numel()
        return super().allreduce(tensors, opts)


# Offsets and overruns.


@caught_by("test_dtype[2-all_gather-int32]")
class StorageOffsetIgnored(ReferenceGroup):
    def exchange(self, call, tensors, opts):
        return super().exchange(call, [t.as_strided(t.shape, t.stride(), 0) for t in tensors], opts)


@caught_by("test_contiguous[3-all_reduce]")
class AddressRoundedDown(ReferenceGroup):
    def write(self, output, value):
        offset = output.storage_offset() // 4 * 4
        super().write(output.as_strided(output.shape, output.stride(), offset), value)


@caught_by("test_dtype[2-reduce_scatter-float16]")
class PaddingWrittenPastTheEnd(ReferenceGroup):
    def write(self, output, value):
        super().write(output, value)
        if output.storage_offset() and output.numel() % 2:
            output.as_strided([1], [1], output.storage_offset() + output.numel()).zero_()


@caught_by("test_strided[2-all_reduce]")
class ResultLeftInAContiguousCopy(ReferenceGroup):
    def allreduce(self, tensors, opts):
        return super().allreduce([tensors[0].contiguous()], opts)


@caught_by("test_dtype[2-all_to_all-float32]")
class OutputReboundNotWritten(ReferenceGroup):
    """The tensor shows the result, but the buffer that it was a view of does not."""

    def write(self, output, value):
        output.data = value.reshape(output.shape)


@caught_by("test_bad_single_size[2-all_gather_single]")
class SpareRoomAccepted(ReferenceGroup):
    def all_gather_single(self, output, tensor, opts):
        return super().all_gather_single(output[: self.size() * len(tensor)], tensor, opts)
