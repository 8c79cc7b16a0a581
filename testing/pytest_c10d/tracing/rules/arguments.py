"""Finds the arguments of a call that NCCL would refuse or misread."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...backends import machine
from ...backends.capabilities import DTYPES, REDUCE_OPS
from ...backends.nccl import NCCL
from ...protocol.rules import Rule
from ...protocol.trace import ANY_SOURCE, POINT_TO_POINT, Site, TracedCall, Violation

Tensors = list[torch.Tensor]
Fault = tuple[Rule, str, str]
"""A broken rule, the problem in words, and the fix in words."""

_IN_PLACE = ("all_reduce", "all_reduce_coalesced", "reduce", "broadcast", *POINT_TO_POINT)
_LACKING = sorted((frozenset(entry.split("+")) for entry in NCCL.unsupported), key=sorted)
_CONTIGUOUS = "pass .contiguous(), and copy the result back if it is an output"
_UNLESS_MIXED = 'unless the group is "cpu:gloo,cuda:nccl" and torch is 2.14 or later'
_REFUSES_TRANSPOSED = machine.release() >= (2, 15)
_ORDERS = {4: torch.channels_last, 5: torch.channels_last_3d}


def tensors_in(value: Any) -> Tensors:
    """Returns the tensors in a value, looking into nested lists and tuples."""
    if isinstance(value, (list, tuple)):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def outputs_and_inputs(
    call: TracedCall, rank: int, arguments: Sequence[Any]
) -> tuple[Tensors, Tensors]:
    """Returns the tensors that a call writes on this rank, and the tensors that it only reads."""
    if call.dtype is None:
        return [], []
    if call.op not in _IN_PLACE:
        return tensors_in(arguments[0]), tensors_in(arguments[1])
    only_reads = {"send": True, "broadcast": call.root == rank, "reduce": call.root != rank}
    tensors = tensors_in(arguments[0])
    return ([], tensors) if only_reads.get(call.op) else (tensors, [])


def strides_of(call: TracedCall, outputs: Tensors, inputs: Tensors) -> tuple[int, ...]:
    """Returns the strides of the tensor whose memory is matched with the other ranks' memory.

    The result is empty if that tensor is contiguous, or the call has no such tensor.
    """
    if call.op in _IN_PLACE:
        tensors = [*outputs, *inputs]
    elif "gather" in call.op:
        tensors = inputs
    else:
        return ()
    if not tensors or tensors[0].layout != torch.strided or tensors[0].is_contiguous():
        return ()
    lengths_and_strides = zip(tensors[0].shape, tensors[0].stride(), strict=True)
    return tuple(stride if length > 1 else 0 for length, stride in lengths_and_strides)


def violations(
    call: TracedCall, rank: int, outputs: Tensors, inputs: Tensors
) -> Iterator[Violation]:
    """Yields each way in which the call's arguments break NCCL's rules."""
    sites = (Site(rank, call, call.line),)
    rules = set()
    for rule, problem, fix in _faults(call, rank, outputs, inputs):
        rules.add(rule)
        only_if = _UNLESS_MIXED if call.op == "monitored_barrier" else ""
        yield Violation(rule, problem, fix, sites, only_if)
    strided = (tensor for tensor in (*outputs, *inputs) if tensor.layout == torch.strided)
    # Earlier releases take a transposed tensor in many calls, and their users may rely on that.
    is_taken = _is_plain if _REFUSES_TRANSPOSED else _is_dense
    if "layout" not in rules and not all(map(is_taken, strided)):
        problem = f"{call.title} refuses any tensor that is not contiguous"
        yield Violation("layout", problem, _CONTIGUOUS, sites, from_release="2.15")


def _faults(call: TracedCall, rank: int, outputs: Tensors, inputs: Tensors) -> Iterator[Fault]:
    is_sparse = any(tensor.layout != torch.strided for tensor in (*outputs, *inputs))
    op = call.op.replace("_single_coalesced", "_single")
    names = {op, call.dtype, call.reduce_op, "sparse" if is_sparse else None}
    for lacking in (entry for entry in _LACKING if entry <= names):
        if lacking.intersection(REDUCE_OPS):
            what = " of ".join(sorted(lacking))
            yield "reduce-op", f"{call.title} refuses {what}", "use MAX or MIN on flags, or gather"
        elif lacking.intersection((*DTYPES, "sparse")):
            what = "sparse" if is_sparse else str(call.dtype)
            fix = "convert it, or view it as a dtype that NCCL has, such as uint8"
            yield "dtype", f"{call.title} refuses {what} tensors", fix
        else:
            fix = 'make this call on a new_group(backend="gloo")'
            yield "operation", f"there is no {call.title}", fix
    if call.reduce_op and str(call.dtype).endswith("fnuz"):
        yield "dtype", f"{call.title} refuses {call.dtype} tensors", "convert it to a wider dtype"
    if call.peer == ANY_SOURCE:
        yield "operation", f"{call.title} with no source is refused", "name the sender, with src="
    if call.peer == rank and not call.is_batched:
        yield "operation", f"{call.title} with itself is refused", "use batch_isend_irecv, or copy_"
    if not is_sparse and (problem := _layout(op, outputs, inputs)):
        yield "layout", f"{call.title} {problem}", _CONTIGUOUS


def _layout(op: str, outputs: Tensors, inputs: Tensors) -> str | None:
    """Returns what NCCL would do wrong with these tensors' memory layout, or None if nothing."""
    both = [*outputs, *inputs]
    if all(tensor.is_contiguous() for tensor in both):
        return None
    if op in ("all_reduce_coalesced", *POINT_TO_POINT):
        return None if all(map(_is_dense, both)) else "refuses a tensor with gaps or overlaps"
    checked = {"all_gather": inputs, "gather": inputs, "reduce_scatter": outputs}.get(op, both)
    is_checked = op not in ("scatter", "reduce_scatter_single")
    if is_checked and not all(map(_is_plain, checked)):
        return "refuses a tensor that is not contiguous"
    if op in ("all_gather", "reduce_scatter"):
        pieces = outputs if op == "all_gather" else inputs
        # A list of equal shapes is copied, so its layout does not matter. The output of
        # reduce_scatter is copied too, but is never copied back.
        is_even = len({piece.shape for piece in pieces}) == 1
        raw = [] if is_even else list(pieces)
        if op == "reduce_scatter":
            raw += outputs
        is_right = all(tensor.is_contiguous() for tensor in raw)
    else:
        is_whole = _is_plain if op == "reduce_scatter_single" else _is_dense
        is_right = all(map(is_whole, both)) and (
            op.startswith("all_to_all") or len({one.is_contiguous() for one in both}) == 1
        )
    return None if is_right else "takes a tensor that is not contiguous for raw memory, silently"


def _is_plain(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor is contiguous, in the default or the channels-last format."""
    order = _ORDERS.get(tensor.dim(), torch.contiguous_format)
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=order)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor fills its memory without gaps or overlaps, in any dimension order."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1]).is_contiguous()
