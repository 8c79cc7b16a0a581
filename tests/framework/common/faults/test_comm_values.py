"""Faults in dtypes and reduce ops, and inputs that do not come back as they were."""

import functools

import pytest
import torch
from c10d_reference import ReferenceGroup

from pytest_c10d.common import AbstractCommTest

caught_by = functools.partial(pytest.mark.caught_by, AbstractCommTest)


# Width and sign.


class _ReducesAs(ReferenceGroup):
    def combine(self, parts, op):
        if parts[0].dtype != self.dtype:
            return super().combine(parts, op)
        return super().combine([part.to(self.stand_in) for part in parts], op).to(self.dtype)


@caught_by("test_dtype[2-all_reduce-int64]")
class Int64AddedAsDouble(_ReducesAs):
    dtype, stand_in = torch.int64, torch.float64


@caught_by("test_dtype[2-reduce-float64]")
class DoubleAddedAsFloat(_ReducesAs):
    dtype, stand_in = torch.float64, torch.float32


@caught_by("test_dtype[2-all_reduce-bfloat16]")
class BfloatAddedAsHalf(_ReducesAs):
    dtype, stand_in = torch.bfloat16, torch.float16


@caught_by("test_dtype[2-reduce_scatter_single-float16]")
class HalfAddedAsBfloat(_ReducesAs):
    dtype, stand_in = torch.float16, torch.bfloat16


@caught_by("test_reduce_op[2-all_reduce-MAX]")
class BytesComparedAsSigned(_ReducesAs):
    dtype, stand_in = torch.uint8, torch.int8


@caught_by("test_dtype[2-all_reduce-uint32]")
class UnsignedWordsComparedAsSigned(_ReducesAs):
    dtype, stand_in = torch.uint32, torch.int32


@caught_by("test_dtype[2-all_reduce-complex128]")
class ImaginaryPartsNotAdded(ReferenceGroup):
    def allreduce(self, tensors, opts):
        # torch hands over a complex tensor as pairs of reals.
        [tensor] = tensors
        return super().allreduce([tensor[..., 0] if tensor.shape[1:] == (2,) else tensor], opts)


@caught_by("test_dtype[2-broadcast-float32]")
class BroadcastIsASumWithZeros(ReferenceGroup):
    """It loses the sign of -0.0."""

    def write(self, output, value):
        super().write(output, value + 0)


# Reduce ops.


@caught_by("test_reduce_op[2-all_reduce-MAX]")
class MaxStartsFromZero(ReferenceGroup):
    def combine(self, parts, op):
        return super().combine([*parts, torch.zeros_like(parts[0])] if op == "MAX" else parts, op)


@caught_by("test_all_reduce_non_finite[3-MIN]")
class MinStartsFromTheLargestFiniteValue(ReferenceGroup):
    def combine(self, parts, op):
        start = torch.full_like(parts[0], torch.finfo(parts[0].dtype).max)
        return super().combine([*parts, start] if op == "MIN" else parts, op)


@caught_by("test_reduce_op_counts_every_rank[3-reduce-AVG]")
class AverageOfAverages(ReferenceGroup):
    def combine(self, parts, op):
        combine = super().combine
        return functools.reduce(lambda so_far, part: combine([so_far, part], op), parts)


@caught_by("test_reduce_op[2-reduce_scatter-BXOR]")
class XorIsOr(ReferenceGroup):
    def combine(self, parts, op):
        return super().combine(parts, "BOR" if op == "BXOR" else op)


@caught_by("test_reduce_op[2-reduce_scatter_single-PRODUCT]")
class OpDroppedWhenAsync(ReferenceGroup):
    def reduce_scatter_single(self, output, tensor, opts):
        if opts.asyncOp:
            opts.reduceOp = torch.distributed.ReduceOp.SUM
        return super().reduce_scatter_single(output, tensor, opts)


@caught_by("test_reduce_op[2-all_reduce-MIN]")
class PathForLongTensorsOnlyAdds(ReferenceGroup):
    def combine(self, parts, op):
        return super().combine(parts, "SUM" if parts[0].nbytes > 2**20 else op)


@caught_by("test_same_bits_on_every_rank[3-all_reduce]")
class EachRankAddsInItsOwnOrder(ReferenceGroup):
    def combine(self, parts, op):
        return functools.reduce(torch.add, [*parts[self.rank() :], *parts[: self.rank()]])


@caught_by("test_meaningless_reduce_op[2-all_reduce]")
class UnknownOpMeansSum(ReferenceGroup):
    def allreduce(self, tensors, opts):
        if tensors[0].is_floating_point() and opts.reduceOp.op.name.startswith("B"):
            opts.reduceOp = torch.distributed.ReduceOp.SUM
        return super().allreduce(tensors, opts)


@caught_by("test_reduce_op[2-reduce-MAX]", kind="error")
class OnlyTheRootRefuses(ReferenceGroup):
    def write(self, output, value):
        if output.dtype == torch.int16:
            raise TypeError("no kernel for int16")
        super().write(output, value)


@caught_by("test_dtype[2-reduce_scatter_single-int32]")
class AccumulatesIntoTheOutput(ReferenceGroup):
    def write(self, output, value):
        super().write(output, output + value.reshape(output.shape))


@caught_by("test_zeros[3-all_gather]")
class ZerosAreNotWorthWriting(ReferenceGroup):
    def write(self, output, value):
        if value.any():
            super().write(output, value)


# Inputs.


@caught_by("test_dtype[2-reduce_scatter_single-float32]")
class InputUsedAsScratch(ReferenceGroup):
    def reduce_scatter_single(self, output, tensor, opts):
        super().reduce_scatter_single(output, tensor, opts).wait()
        return self.submit(lambda: self.write(tensor.chunk(self.size())[self.rank()], output), [])


@caught_by("test_reduce_op[2-reduce_scatter-AVG]")
class InputsDividedInPlace(ReferenceGroup):
    def reduce_scatter(self, outputs, inputs, opts):
        if opts.reduceOp.op.name == "AVG":
            opts.reduceOp = torch.distributed.ReduceOp.SUM
            for piece in inputs[0]:
                piece /= self.size()
        return super().reduce_scatter(outputs, inputs, opts)


@caught_by("test_in_place[3-all_gather_single]")
class OutputClearedBeforeInputIsRead(ReferenceGroup):
    def all_gather_single(self, output, tensor, opts):
        return super().all_gather_single(output.zero_(), tensor, opts)


@caught_by("test_reused_tensors[3-all_gather]")
class CachesByAddress(ReferenceGroup):
    last = None

    def allgather(self, outputs, inputs, opts):
        if self.last is None or self.last.data_ptr() != inputs[0].data_ptr():
            self.last, self.staged = inputs[0], inputs[0].clone()
        return super().allgather(outputs, [self.staged], opts)


@caught_by("test_inference_mode[3-all_reduce]", kind="error")
class WritesOutsideInferenceMode(ReferenceGroup):
    def write(self, output, value):
        with torch.inference_mode(False):
            output.copy_(value)
