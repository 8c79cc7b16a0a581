"""The backend's operations. Each operation checks its arguments, and then submits a job.

Every collective is one `exchange`, in which all ranks see what all ranks put in, and then some
local arithmetic. Ranks in the arguments are ranks within the group.
"""

# torch's stubs give these methods overloads that a backend is never called with.
# mypy: disable-error-code="override"

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import checks, reductions
from .base import GroupBase
from .wire import Message
from .work import ReferenceWork

Tensors = Sequence[Tensor]


class ReferenceGroup(GroupBase):
    # The steps that operations share.

    """A process group whose collectives, sends and receives move their data through a Store."""

    def exchange(self, call: str, tensors: Tensors, opts: Any) -> list[Tensors]:
        """Returns every rank's tensors, in rank order. All ranks must give the same `call`."""
        timeout = opts.timeout if opts and opts.timeout > timedelta(0) else self.timeout
        messages = self.transport.exchange(Message(call, tensors), timeout)
        for rank, message in enumerate(messages):
            if message.call != call:
                raise dist.DistBackendError(
                    f"rank {self.rank()} called {call}, but rank {rank} called {message.call}"
                )
        return [message.tensors for message in messages]

    def combine(self, parts: Tensors, op: str) -> Tensor:
        """Reduces `parts`, which has one tensor from each rank. `op` is a name such as "SUM"."""
        return reductions.combine(parts, op)

    def write(self, output: Tensor, value: Tensor) -> None:
        """Puts a result into the caller's tensor, whatever that tensor's strides are."""
        if (output.dtype, output.numel()) != (value.dtype, value.numel()):
            raise dist.DistBackendError(f"got {_layout(value)} for an output of {_layout(output)}")
        # Writing through `data` hides the change from autograd, which does not count a collective
        # as an in-place change.
        output.data.copy_(value.reshape(output.shape))

    def _reduced(self, call: str, tensors: Tensors, op: reductions.Op, opts: Any) -> Tensors:
        mine = [reductions.contribution(tensor, op) for tensor in tensors]
        everyone = self.exchange(f"{call}({op.name}, {_layout(*tensors)})", mine, opts)
        return [self.combine(parts, op.name) for parts in zip(*everyone, strict=True)]

    def _write_all(self, outputs: Tensors, values: Tensors) -> None:
        for output, value in zip(outputs, values, strict=True):
            self.write(output, value)

    # Moving data.

    def barrier(self, opts: Any = None) -> ReferenceWork:
        def job() -> None:
            self.exchange("barrier", [], opts)

        return self.submit(job, [])

    def broadcast(self, tensors: Tensors, opts: Any) -> ReferenceWork:
        checks.dense(tensor := checks.only(tensors))
        root = checks.root(opts.rootRank, opts.rootTensor, self.size())

        def job() -> None:
            call = f"broadcast(root {root}, {_layout(tensor)})"
            everyone = self.exchange(call, [tensor] if self.rank() == root else [], opts)
            if self.rank() != root:
                self.write(tensor, everyone[root][0])

        return self.submit(job, [tensor])

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> ReferenceWork:
        slots, tensor = checks.one_per_rank(outputs, self.size()), checks.only(inputs)
        return self.allgather_coalesced([[slot] for slot in slots], [tensor], opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> ReferenceWork:
        if len(outputs) != self.size() or any(len(row) != len(inputs) for row in outputs):
            raise ValueError(f"expected {self.size()} lists of {len(inputs)} outputs")
        slots = [slot for row in outputs for slot in row]
        checks.dense(*inputs, *slots)
        for slot, tensor in zip(outputs[self.rank()], inputs, strict=True):
            checks.same_shape(slot, tensor)

        def job() -> None:
            everyone = self.exchange(f"all_gather({_layout(*slots)})", inputs, opts)
            self._write_all(slots, [tensor for theirs in everyone for tensor in theirs])

        return self.submit(job, slots)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> ReferenceWork:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> ReferenceWork:
        checks.wholes(outputs, inputs, self.size())

        def job() -> None:
            everyone = self.exchange(f"all_gather_single({_layout(*inputs)})", inputs, opts)
            for output, parts in zip(outputs, zip(*everyone, strict=True), strict=True):
                self.write(output, _joined(parts))

        return self.submit(job, outputs)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> ReferenceWork:
        tensor, root = checks.only(inputs), checks.rank(opts.rootRank, self.size())
        slots = checks.root_list(outputs, tensor, self.rank() == root, self.size())

        def job() -> None:
            everyone = self.exchange(f"gather(root {root}, {_layout(tensor)})", [tensor], opts)
            if self.rank() == root:
                self._write_all(slots, [theirs[0] for theirs in everyone])

        return self.submit(job, slots)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> ReferenceWork:
        output, root = checks.only(outputs), checks.rank(opts.rootRank, self.size())
        pieces = checks.root_list(inputs, output, self.rank() == root, self.size())

        def job() -> None:
            everyone = self.exchange(f"scatter(root {root}, {_layout(output)})", pieces, opts)
            self.write(output, everyone[root][self.rank()])

        return self.submit(job, [output])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> ReferenceWork:
        slots = checks.one_per_rank([outputs], self.size())
        pieces = checks.one_per_rank([inputs], self.size())
        checks.dense(*slots, *pieces)
        return self.submit(lambda: self._swap(slots, pieces, opts), slots)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any,
    ) -> ReferenceWork:
        checks.dense(output, tensor)
        slots = output.detach().split(checks.splits(output, output_splits, self.size()))
        pieces = tensor.detach().split(checks.splits(tensor, input_splits, self.size()))
        return self.submit(lambda: self._swap(slots, pieces, opts), [output])

    def _swap(self, slots: Tensors, pieces: Tensors, opts: Any) -> None:
        everyone = self.exchange(f"all_to_all({pieces[0].dtype})", pieces, opts)
        self._write_all(slots, [theirs[self.rank()] for theirs in everyone])

    # Reductions.

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> ReferenceWork:
        # DDP's join calls this with a bare tensor and nothing else.
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        opts = opts or dist.AllreduceOptions()
        if checks.only(tensors).is_sparse:
            return self._allreduce_sparse(tensors[0], opts)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> ReferenceWork:
        checks.dense(*tensors)
        op = reductions.parse(opts.reduceOp, tensors)

        def job() -> None:
            self._write_all(tensors, self._reduced("all_reduce", tensors, op, opts))

        return self.submit(job, tensors)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> ReferenceWork:
        if reductions.parse(opts.reduceOp, [tensor]).name != "SUM":
            raise ValueError("only SUM is supported for sparse tensors")
        # torch passes a real view of a complex tensor, and new entries do not show through it.
        if tensor._base is not None and tensor._base.is_complex():
            tensor = tensor._base

        def job() -> None:
            mine = tensor.coalesce()
            call = f"all_reduce(sparse, {tensor.dtype} {list(tensor.shape)})"
            everyone = self.exchange(call, [mine.indices(), mine.values()], opts)
            indices, values = zip(*everyone, strict=True)
            total = torch.sparse_coo_tensor(
                torch.cat(indices, dim=1), torch.cat(values), tensor.shape, check_invariants=True
            )
            tensor.copy_(total.coalesce())

        return self.submit(job, [tensor])

    def reduce(self, tensors: Tensors, opts: Any) -> ReferenceWork:
        checks.dense(tensor := checks.only(tensors))
        root = checks.root(opts.rootRank, opts.rootTensor, self.size())
        op = reductions.parse(opts.reduceOp, tensors)

        def job() -> None:
            (total,) = self._reduced(f"reduce to root {root} ", [tensor], op, opts)
            if self.rank() == root:
                self.write(tensor, total)

        return self.submit(job, [tensor])

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any
    ) -> ReferenceWork:
        output, pieces = checks.only(outputs), checks.one_per_rank(inputs, self.size())
        checks.dense(output, *pieces)
        checks.same_shape(output, pieces[self.rank()])
        op = reductions.parse(opts.reduceOp, pieces)

        def job() -> None:
            self.write(output, self._reduced("reduce_scatter", pieces, op, opts)[self.rank()])

        return self.submit(job, [output])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> ReferenceWork:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> ReferenceWork:
        checks.wholes(inputs, outputs, self.size())
        op = reductions.parse(opts.reduceOp, inputs)

        def job() -> None:
            totals = self._reduced("reduce_scatter_single", inputs, op, opts)
            for output, total in zip(outputs, totals, strict=True):
                self.write(output, total.reshape(self.size(), output.numel())[self.rank()])

        return self.submit(job, outputs)

    # Point-to-point. Each peer and tag has a lane, so order is kept only where it is promised.

    def send(self, tensors: Tensors, peer: int, tag: int) -> ReferenceWork:
        checks.dense(checks.only(tensors))
        checks.rank(peer, self.size())

        def job() -> None:
            self.transport.send(Message("send", tensors), peer, tag, self.timeout)

        return self.submit(job, tensors, lane=("send", peer, tag))

    def recv(self, tensors: Tensors, peer: int, tag: int) -> ReferenceWork:
        return self._receive(tensors, (checks.rank(peer, self.size()),), tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> ReferenceWork:
        peers = tuple(peer for peer in range(self.size()) if peer != self.rank())
        return self._receive(tensors, peers, tag)

    def _receive(self, tensors: Tensors, peers: tuple[int, ...], tag: int) -> ReferenceWork:
        checks.dense(tensor := checks.only(tensors))

        def job() -> int:
            sender, message = self.transport.receive(peers, tag, self.timeout)
            self.write(tensor, message.tensors[0])
            return sender

        return self.submit(job, [tensor], lane=("recv", peers, tag))

    # The names before torch 2.13 forward to the new ones, so that a subclass overrides one method.

    def _allgather_base(self, *arguments: Any) -> ReferenceWork:
        return self.all_gather_single(*arguments)

    def allgather_into_tensor_coalesced(self, *arguments: Any) -> ReferenceWork:
        return self.all_gather_single_coalesced(*arguments)

    def alltoall_base(self, *arguments: Any) -> ReferenceWork:
        return self.all_to_all_single(*arguments)

    def _reduce_scatter_base(self, *arguments: Any) -> ReferenceWork:
        return self.reduce_scatter_single(*arguments)

    def reduce_scatter_tensor_coalesced(self, *arguments: Any) -> ReferenceWork:
        return self.reduce_scatter_single_coalesced(*arguments)


def _layout(*tensors: Tensor) -> str:
    return ", ".join(f"{tensor.numel()} x {tensor.dtype}" for tensor in tensors)


def _joined(parts: Tensors) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])
