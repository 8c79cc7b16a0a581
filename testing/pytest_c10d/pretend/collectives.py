"""NCCL's collectives, each as one exchange of bytes on gloo.

gloo lacks unequal shapes, several dtypes and reduce ops, and some forms of arguments. An exchange
of bytes has none of these limits. Each rank gets the pieces that concern it, and combines them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import errors, queues

Pieces = Sequence[Tensor | None]
"""A tensor for each member of the group, or None where there is nothing to send or receive."""

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


class Plan(NamedTuple):
    """What one rank sends, and where what it receives goes."""

    sends: Pieces
    receives: Pieces
    is_reduced: bool = False
    """Whether the received pieces are combined into one tensor.

    Each of `receives` is that tensor.
    """


class Planner:
    """The maker of one rank's plans for a collective.

    It has a method for each collective, which takes the same tensors as the group's own method.
    """

    def __init__(self, rank: int, size: int, root: int) -> None:
        self._rank = rank
        self._size = size
        self._root = root
        self.copies: list[tuple[Tensor, Tensor]] = []
        """Each output that is not contiguous, with the tensor that stands in for it."""

    def all_reduce_coalesced(self, tensors: list[Tensor]) -> list[Plan]:
        return [Plan([one] * self._size, [one] * self._size, True) for one in tensors]

    all_reduce = all_reduce_coalesced

    def reduce(self, tensors: list[Tensor]) -> list[Plan]:
        return [
            Plan(self._only_the_roots(tensors[0]), self._at_the_root(tensors * self._size), True)
        ]

    def broadcast(self, tensors: list[Tensor]) -> list[Plan]:
        return [Plan(self._at_the_root(tensors * self._size), self._only_the_roots(tensors[0]))]

    def all_gather(self, outputs: list[list[Tensor]], inputs: list[Tensor]) -> list[Plan]:
        return [Plan(inputs * self._size, outputs[0])]

    def all_gather_single(self, output: Tensor, tensor: Tensor) -> list[Plan]:
        return [Plan([tensor] * self._size, self._cut(self._writable(output).view(-1)))]

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor]) -> list[Plan]:
        return [Plan(self._only_the_roots(inputs[0]), self._at_the_root(*outputs[:1]))]

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]]) -> list[Plan]:
        return [Plan(self._at_the_root(*inputs[:1]), self._only_the_roots(outputs[0]))]

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]]) -> list[Plan]:
        return [Plan(inputs[0], outputs * self._size, True)]

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor) -> list[Plan]:
        return [Plan(self._cut(tensor.reshape(-1)), [output] * self._size, True)]

    def all_to_all(self, outputs: list[Tensor], inputs: list[Tensor]) -> list[Plan]:
        return [Plan(inputs, outputs)]

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int]
    ) -> list[Plan]:
        return [Plan(self._cut(tensor, input_rows), self._cut(output, output_rows))]

    def _cut(self, tensor: Tensor, rows: Sequence[int] = ()) -> Pieces:
        """Splits a tensor into a piece for each rank, with the given numbers of rows or equally."""
        if not rows and len(tensor) % self._size:
            text = f"Tensor's dim 0 does not divide equally across group size {self._size}"
            raise errors.as_on_gpus(text)
        return torch.split(tensor, list(rows) or [len(tensor) // self._size] * self._size)

    def _writable(self, output: Tensor) -> Tensor:
        """Returns the output, or a contiguous stand-in that is later copied into the output."""
        if not output.is_contiguous():
            self.copies.append((output, output.contiguous()))
            return self.copies[-1][1]
        return output

    def _only_the_roots(self, tensor: Tensor) -> Pieces:
        """Returns pieces that have the tensor in the root's position, and None in all others."""
        return [tensor if rank == self._root else None for rank in range(self._size)]

    def _at_the_root(self, tensors: Sequence[Tensor] = ()) -> Pieces:
        """Returns the tensors if this rank is the root, and otherwise None for each rank."""
        return tensors if self._rank == self._root else [None] * self._size


def start(
    gloo: Any, operation: str, reduce_op: str, args: Sequence[Any], outputs: Sequence[Tensor]
) -> queues.Handle:
    """Starts a collective on the group's gloo backend, and returns its handle.

    `args` are the arguments of the group's method, and end with the call's options.
    """
    __tracebackhide__ = True
    *tensors, options = args
    root = getattr(options, "rootRank", 0)
    size = gloo.size()
    if not 0 <= root < size:
        raise errors.as_on_gpus(f"invalid root rank: {root}", ValueError)
    planner = Planner(gloo.rank(), size, root)
    with queues.unseen():
        if operation.endswith("_single_coalesced"):
            plan_one = getattr(planner, operation.removesuffix("_coalesced"))
            plans = [plan for pair in zip(*tensors, strict=True) for plan in plan_one(*pair)]
        else:
            plans = getattr(planner, operation)(*tensors)
        for plan in plans:
            _check(plan, operation, gloo.rank(), size)
        sends = [
            [_bytes(plan.sends[rank], reduce_op, options) for plan in plans] for rank in range(size)
        ]
        sent = [sum(map(len, parts)) for parts in sends]
        lengths = [[_length(plan.receives[rank]) for plan in plans] for rank in range(size)]
        expected = list(map(sum, lengths))
        arrived = torch.empty(sum(expected), dtype=torch.uint8, device="cpu")
        leaving = torch.cat([part for parts in sends for part in parts])
    work = gloo.alltoall_base(arrived, leaving, expected, sent, dist.AllToAllOptions())

    def finish() -> None:
        by_rank = [
            part.split(row) for part, row in zip(arrived.split(expected), lengths, strict=True)
        ]
        for plan, parts in zip(plans, zip(*by_rank, strict=True), strict=True):
            _deliver(plan, parts, reduce_op)
        for output, stand_in in planner.copies:
            output.data.copy_(stand_in)

    return queues.Handle([work], finish, outputs)


def _check(plan: Plan, operation: str, rank: int, size: int) -> None:
    """Raises as NCCL would if a plan's tensors do not fit in number, dtype or size."""
    __tracebackhide__ = True
    if len(plan.sends) != size or len(plan.receives) != size:
        text = f"{operation} takes a list with one tensor for each of the group's {size} ranks"
        raise errors.as_on_gpus(text, ValueError)
    if len({one.dtype for one in (*plan.sends, *plan.receives) if one is not None}) > 1:
        raise errors.as_on_gpus(f"the tensors of {operation} must have the same type", TypeError)
    if _length(plan.sends[rank]) != _length(plan.receives[rank]):
        text = f"the size of the output of {operation} does not fit that of its input"
        raise errors.as_on_gpus(text, ValueError)


def _length(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.nbytes


def _bytes(tensor: Tensor | None, reduce_op: str, options: Any) -> Tensor:
    """Returns a copy of the bytes to send for a tensor, multiplied first for `PREMUL_SUM`."""
    if tensor is None or not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    if reduce_op == "PREMUL_SUM":
        factor = options.reduceOp.__getstate__()[1]
        tensor = (tensor.reshape(-1) * factor).to(tensor.dtype)
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8)


def _deliver(plan: Plan, parts: Sequence[Tensor], reduce_op: str) -> None:
    """Writes the bytes from each rank into a plan's outputs, combining them if it is reduced."""
    # Cloning a part aligns its memory for the output's dtype.
    pairs = [
        (output, part.clone().view(output.dtype).view(output.shape))
        for output, part in zip(plan.receives, parts, strict=True)
        if output is not None and output.numel()
    ]
    if plan.is_reduced and pairs:
        pairs = [(pairs[0][0], _combine([value for _, value in pairs], reduce_op))]
    for output, value in pairs:
        # The write goes through `data`, since autograd does not count NCCL's writes as changes.
        output.data.copy_(value)


def _combine(values: list[Tensor], reduce_op: str) -> Tensor:
    is_narrow = values[0].is_floating_point() and values[0].element_size() < 4
    wide = [value.float() for value in values] if is_narrow else values
    total = functools.reduce(_COMBINE.get(reduce_op, torch.add), wide)
    if reduce_op != "AVG":
        return total
    is_whole = not (total.is_floating_point() or total.is_complex())
    return total.div(len(values), rounding_mode="trunc" if is_whole else None)
