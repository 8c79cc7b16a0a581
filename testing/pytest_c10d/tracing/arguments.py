"""Reads, from the arguments of a `ProcessGroup` method, what all ranks must agree on."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..protocol.trace import ANY_SOURCE

Details = dict[str, Any]
"""Fields of a `TracedCall`, by name. Roots and peers are still ranks within the group."""

_UNSET = timedelta(0)


def _whole(value: Any) -> Details:
    """Returns the shape, size and dtype of a tensor, or of the first tensor in a list.

    Most methods take a tensor, or a list of tensors, wrapped in a list of one.
    """
    tensor = value if isinstance(value, torch.Tensor) else value[0]
    return {"shape": tuple(tensor.shape), "size": tensor.numel(), "dtype": str(tensor.dtype)[6:]}


def _each(tensors: Any) -> Details:
    """Returns the shape and dtype of the first tensor in a list, and the size of each tensor."""
    if not isinstance(tensors[0], torch.Tensor):
        tensors = tensors[0]
    return _whole(tensors) | {"size": tuple(tensor.numel() for tensor in tensors)}


def _reduce_op(given: Any) -> Details:
    if given is None:
        return {"reduce_op": "SUM"}
    op = getattr(given, "reduceOp", given)
    return {"reduce_op": _REDUCE_OPS[int(getattr(op, "op", op))]}


_REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def _root(given: Any) -> Details:
    return {"root": 0 if given is None else int(getattr(given, "rootRank", given))}


def _reduce(tensors: Any, options: Any = None, op: Any = None, *_: Any) -> Details:
    return (
        _whole(tensors) | _root(options) | _reduce_op(op if isinstance(options, int) else options)
    )


def _all_to_all(outputs: Any, inputs: Any, *_: Any) -> Details:
    sent = _each(inputs)["size"]
    expected = _each(outputs)["size"]
    return _whole(inputs) | {"size": None, "exchange": (sent, expected)}


def _all_to_all_single(output: Any, source: Any, out_rows: Any, in_rows: Any, *_: Any) -> Details:
    def elements(tensor: torch.Tensor, rows: Any) -> tuple[int, ...]:
        return tuple(int(count) * tensor.shape[1:].numel() for count in rows)

    if not out_rows and not in_rows:
        return _whole(source)
    exchange = (elements(source, in_rows), elements(output, out_rows))
    return _whole(source) | {"size": None, "exchange": exchange if all(exchange) else None}


def _transfer(tensors: Any, peer: Any, tag: Any = 0, *_: Any) -> Details:
    return _whole(tensors) | {"peer": int(peer), "tag": int(tag)}


Reader = Callable[..., Details]

# Each operation has the reader of its arguments, and the names of its method across torch releases.
_TABLE: dict[str, tuple[Reader, tuple[str, ...]]] = {
    "all_reduce": (lambda t, o=None, *_: _whole(t) | _reduce_op(o), ("allreduce",)),
    "all_reduce_coalesced": (
        lambda t, o=None, *_: _each(t) | _reduce_op(o),
        ("allreduce_coalesced",),
    ),
    "reduce": (_reduce, ("reduce",)),
    "broadcast": (lambda t, o=None, *_: _whole(t) | _root(o), ("broadcast",)),
    "all_gather": (lambda out, *_: _each(out), ("allgather",)),
    "all_gather_single": (lambda out, t, *_: _whole(t), ("all_gather_single", "_allgather_base")),
    "all_gather_coalesced": (lambda out, t, *_: _each(t), ("allgather_coalesced",)),
    "all_gather_single_coalesced": (
        lambda out, t, *_: _each(t),
        ("all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
    ),
    "gather": (lambda out, t, o=None, *_: _whole(t) | _root(o), ("gather",)),
    "gather_single": (
        lambda out, t, o=None, *_: _whole(t) | _root(o),
        ("gather_single", "gather_into_tensor"),
    ),
    "scatter": (lambda out, t, o=None, *_: _whole(out) | _root(o), ("scatter",)),
    "reduce_scatter": (lambda out, t, o=None, *_: _each(t) | _reduce_op(o), ("reduce_scatter",)),
    "reduce_scatter_single": (
        lambda out, t, o=None, *_: _whole(t) | _reduce_op(o),
        ("reduce_scatter_single", "_reduce_scatter_base"),
    ),
    "reduce_scatter_single_coalesced": (
        lambda out, t, o=None, *_: _each(t) | _reduce_op(o),
        ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
    ),
    "all_to_all": (_all_to_all, ("alltoall",)),
    "all_to_all_single": (_all_to_all_single, ("all_to_all_single", "alltoall_base")),
    "barrier": (lambda *_: {}, ("barrier",)),
    "monitored_barrier": (lambda *_: {}, ("monitored_barrier",)),
    "send": (_transfer, ("send",)),
    "recv": (_transfer, ("recv",)),
}
METHODS: dict[str, tuple[str, Reader]] = {
    **{method: (op, read) for op, (read, methods) in _TABLE.items() for method in methods},
    "recv_anysource": ("recv", lambda t, tag=0, *_: _transfer(t, ANY_SOURCE, tag)),
}


def own_timeout(arguments: tuple[Any, ...]) -> float | None:
    """Returns the first timeout among the arguments, in seconds, or None if there is none.

    torch marks an unset timeout with 0 or less.
    """
    for argument in arguments:
        timeout = getattr(argument, "timeout", argument)
        if isinstance(timeout, timedelta) and timeout > _UNSET:
            return timeout.total_seconds()
        if isinstance(timeout, float) and timeout > 0:
            return timeout
    return None
