"""Faults that are each modelled on a public report of a bug in a backend."""

import functools

import pytest
import torch
import torch.distributed as dist
from c10d_reference import ReferenceGroup

from pytest_c10d import skip_if_win32
from pytest_c10d.common import AbstractCommTest, AbstractTimeoutTest

pytestmark = skip_if_win32("every failure costs new ranks, which are slow to start there")

caught_by = functools.partial(pytest.mark.caught_by, AbstractCommTest)
caught_by_timeout = functools.partial(pytest.mark.caught_by, AbstractTimeoutTest)
exhaustive = pytest.mark.exhaustive


@exhaustive
@caught_by("test_pairs_with_coalescing[2-reduce_scatter_single-coalescing]", kind="error")
class CoalescedScatterFailsAlone(ReferenceGroup):
    """https://github.com/intel/torch-xpu-ops/issues/1872"""

    def reduce_scatter_single_coalesced(self, outputs, inputs, opts):
        if self.size() == 1 and len(inputs) > 1:
            raise RuntimeError("a group of one has no peer")
        return super().reduce_scatter_single_coalesced(outputs, inputs, opts)


@exhaustive
@caught_by("test_pairs_with_uneven_pieces[2-reduce_scatter]")
class UnevenScatterLeavesOutItsOwnPiece(ReferenceGroup):
    """https://github.com/meta-pytorch/torchcomms/pull/477"""

    def reduce_scatter(self, outputs, inputs, opts):
        pieces = list(inputs[0])
        if len({piece.numel() for piece in pieces}) > 1:
            pieces[self.rank()] = torch.zeros_like(pieces[self.rank()])
        return super().reduce_scatter(outputs, [pieces], opts)


@exhaustive
@caught_by("test_reduce_op[2-all_reduce-BXOR]")
class BitwiseOpsAreSums(ReferenceGroup):
    """https://github.com/meta-pytorch/torchcomms/pull/2082"""

    def combine(self, parts, op):
        return super().combine(parts, "SUM" if op in ("BAND", "BOR", "BXOR") else op)


@exhaustive
@caught_by("test_reduce_op[2-all_reduce-AVG]")
class AverageIsDividedByTheLength(ReferenceGroup):
    """https://github.com/meta-pytorch/torchcomms/pull/287"""

    def combine(self, parts, op):
        total = super().combine(parts, "SUM" if op == "AVG" else op)
        return total / max(total.numel(), 1) if op == "AVG" else total


@exhaustive
@caught_by_timeout("test_call_timeout[2]", kind="hang")
class GatherAndScatterDropTheirTimeout(ReferenceGroup):
    """https://github.com/meta-pytorch/torchcomms/pull/2316"""

    def exchange(self, call, tensors, opts):
        is_dropped = call.startswith(("gather", "scatter"))
        return super().exchange(call, tensors, None if is_dropped else opts)


@exhaustive
@caught_by_timeout("test_subgroup_timeout[2]", kind="hang")
class TransfersIgnoreTheGroupsTimeout(ReferenceGroup):
    """https://github.com/meta-pytorch/torchcomms/pull/2822"""

    def _receive(self, tensors, peers, tag):
        def job():
            sender, message = self.transport.receive(peers, tag, dist.default_pg_timeout)
            self.write(tensors[0], message.tensors[0])
            return sender

        return self.submit(job, tensors, lane=("recv", peers, tag))


@exhaustive
@caught_by("test_irecv_returns_before_the_send[2-recv]")
class TagIsTakenForAsyncOp(ReferenceGroup):
    """https://github.com/meta-pytorch/torchcomms/pull/2275"""

    def recv(self, tensors, peer, tag):
        work = super().recv(tensors, peer, tag)
        if not tag:
            work.wait()
        return work


@caught_by("test_changing_lengths_leak_nothing[2-all_reduce]")
class KeepsABufferForEachLength(ReferenceGroup):
    """https://github.com/pytorch/pytorch/issues/7702"""

    def allreduce(self, tensors, opts=None):
        buffers = vars(self).setdefault("buffers", {})
        for tensor in tensors if isinstance(tensors, list) else ():
            if not tensor.is_sparse and tensor.nbytes not in buffers:
                buffers[tensor.nbytes] = tensor.detach().clone()
        return super().allreduce(tensors, opts)


@caught_by("test_members_agree_on_the_sequence_number[3-send]")
class CountsTransfersAsCollectives(ReferenceGroup):
    """https://github.com/pytorch/pytorch/issues/148976"""

    sent = 0

    def send(self, tensors, peer, tag):
        self.sent += 1
        return super().send(tensors, peer, tag)

    def _get_sequence_number_for_group(self):
        return super()._get_sequence_number_for_group() + self.sent


@caught_by("test_repeated_with_other_splits[3]", kind=("wrong", "error"))
class PlanIsCachedWithoutItsSplits(ReferenceGroup):
    """https://github.com/tenstorrent/tt-metal/issues/57357"""

    last = None

    def all_to_all_single(self, output, tensor, output_splits, input_splits, opts):
        # All ranks must agree that they have the plan, or one would refuse what another sends.
        key = (output.shape, tensor.shape, tensor.dtype, bool(input_splits))
        mine = torch.tensor([self.last is not None and self.last[0] == key])
        hits = [torch.zeros_like(mine) for _ in range(self.size())]
        if input_splits:
            self.allgather([hits], [mine], opts).wait()
        if all(hits):
            output_splits, input_splits = self.last[1]
        self.last = (key, (output_splits, input_splits))
        return super().all_to_all_single(output, tensor, output_splits, input_splits, opts)
