"""Runs on gloo the calls of groups that have asked for NCCL, and refuses what NCCL would."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import dispatcher, patches
from ..backends.nccl import NCCL
from ..tracing import accounts
from ..tracing.arguments import METHODS, Reader
from ..tracing.rules.arguments import tensors_in
from . import callers, collectives, errors, gpus, places, queues, tensors
from .nccl_groups import NcclGroup, groups
from .torch_parts import Function

_CPU = torch.device("cpu")
_AS_GLOO_HAS_THEM = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.int64,
)
"""The dtypes that gloo's own calls handle as NCCL's do."""


def install() -> None:
    """Wraps the methods through which a group's calls are made, counted and waited for."""
    wrap = functools.partial(patches.wrap_method, is_innermost=True)
    for name, (operation, read) in METHODS.items():
        if hasattr(dist.ProcessGroup, name):
            wrap(dist.ProcessGroup, name, functools.partial(_as_on_nccl, operation, read))
    wrap(dist.ProcessGroup, "_start_coalescing", _coalescing)
    wrap(dist.ProcessGroup, "_end_coalescing", _coalescing)
    wrap(dist.ProcessGroup, "_get_sequence_number_for_group", _counting_no_transfers)
    wrap(dist.Work, "wait", _waiting_in_order)
    for name, operator in dispatcher.operators("_c10d_functional").items():
        if name != "wait_tensor":
            tensors.handlers[operator] = tensors.handlers[operator.overloadpacket] = _functional
    accounts.Pretence.is_on_nccl = _is_on_nccl


def _is_on_nccl(group: dist.ProcessGroup, arguments: Sequence[Any]) -> bool:
    """Tells whether a call on a group, with these arguments, would go to NCCL."""
    known = groups.get(group)
    if known is None or not known.takes_the_cpu:
        return known is not None
    return any(places.of(tensor).is_gpu for tensor in tensors_in(arguments))


def admit(group: Any, what: str, given: Sequence[Tensor]) -> bool:
    """Tells whether NCCL would get these tensors, and raises if NCCL would refuse them.

    It also claims the tensors' GPU for this rank. `what` names the call in an error.
    """
    __tracebackhide__ = True
    if not _is_on_nccl(group, given):
        return False
    sure = {place for place in map(places.of, given) if place.is_sure}
    if places.HOST in sure:
        raise errors.as_on_gpus(
            f"No backend type associated with device type cpu: {what} got a CPU tensor, and NCCL "
            "takes only tensors on a GPU. Move it to this rank's device"
        )
    if len(sure) > 1:
        devices = " and ".join(sorted(str(place.device) for place in sure))
        raise errors.as_on_gpus(f"the tensors of {what} must be on one GPU, and are on {devices}")
    bound = group.bound_device_id
    if bound is not None and any(place.index != bound.index for place in sure):
        raise errors.as_on_gpus(
            "Attempt to perform collective on tensor not on device passed to init_process_group: "
            f"the group is bound to cuda:{bound.index}, and {what} got a tensor on another GPU",
            dist.DistBackendError,
        )
    for place in sure or set(map(places.of, given[:1])):
        if place.index is not None:
            groups[group].use(place.index)
    return True


def _functional(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Checks a functional collective, which reaches its group from C++."""
    __tracebackhide__ = True
    for group in list(groups):
        if any(one is group or (type(one) is str and one == group.group_name) for one in args[-2:]):
            admit(group, func.__name__.partition(".")[0], tensors_in(args))
    return tensors.compute(func, args, kwargs)


def _as_on_nccl(operation: str, read: Reader, method: Function) -> Function:
    """Wraps a method of `ProcessGroup`, to check a call as NCCL would and run it on gloo."""

    def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        given = (*args, *kwargs.values())
        buffers = tensors_in(given)
        if operation == "barrier":
            _prepare_barrier(group, *given[:1])
        if not admit(group, operation, buffers):
            return method(group, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            facts = read(*given)
            _refuse_what_nccl_lacks(operation, facts, buffers)
            known = groups[group]
            storages = known.queue.make_way_for(buffers)
            if operation in ("send", "recv"):
                return _transfer(known, group, operation, method, *given)
            if not (buffers and hasattr(given[-1], "timeout")):
                work = method(group, *args, **kwargs)
            elif _is_as_on_gloo(operation, facts, buffers[0]):
                work = _on_gloo(functools.partial(method, group), buffers[0], given[-1])
            elif hasattr(collectives.Planner, operation.removesuffix("_coalesced")):
                gloo = dist.ProcessGroup._get_backend(group, _CPU)
                outputs = tensors_in(given[0])
                work = collectives.start(
                    gloo, operation, facts.get("reduce_op", ""), given, outputs
                )
            else:
                errors.refuse(operation)
        if work is not None:
            known.queue.collectives[work] = storages
        return work

    return call


def _prepare_barrier(group: dist.ProcessGroup, options: Any = None) -> None:
    """Claims the GPUs that a barrier names, and has the barrier itself run on the CPU."""
    __tracebackhide__ = True
    if options is None:
        return
    if group in groups and not groups[group].takes_the_cpu:
        for index in options.device_ids:
            groups[group].use(gpus.index_of(index))
    options.device = _CPU


def _refuse_what_nccl_lacks(operation: str, facts: dict[str, Any], buffers: list[Tensor]) -> None:
    """Raises if NCCL does not support a call's operation, dtype, reduce op, layout or peer."""
    __tracebackhide__ = True
    names = {
        operation.replace("_single_coalesced", "_single"),
        *map(facts.get, ("dtype", "reduce_op")),
    }
    if any(tensor.layout != torch.strided for tensor in buffers):
        names.add("sparse")
    if facts.get("peer", 0) < 0:
        names.add("any_source")
    if facts.get("reduce_op") == "PREMUL_SUM" and not buffers[0].is_floating_point():
        raise errors.as_on_gpus(
            "PreMulSum Data type must be half, float, bfloat16 or double", TypeError
        )
    for entry in NCCL.unsupported:
        if names.issuperset(entry.split("+")):
            raise errors.as_on_gpus(f"NCCL does not support {entry.replace('+', ' with ')}")


def _is_as_on_gloo(operation: str, facts: dict[str, Any], tensor: Tensor) -> bool:
    """Tells whether gloo's own call does what NCCL's does. All ranks must get the same answer."""
    is_a_sum = operation == "all_reduce" and facts["reduce_op"] == "SUM"
    return tensor.dtype in _AS_GLOO_HAS_THEM and (is_a_sum or operation == "broadcast")


def _on_gloo(method: Function, tensor: Tensor, options: Any) -> Any:
    """Makes gloo's own call, on a contiguous copy if the tensor is not contiguous."""
    __tracebackhide__ = True
    if tensor.is_contiguous():
        return method([tensor], options)
    with queues.unseen():
        copy = tensor.contiguous()
    return queues.Handle([method([copy], options)], lambda: tensor.data.copy_(copy), [tensor])


def _transfer(
    known: NcclGroup,
    group: dist.ProcessGroup,
    operation: str,
    method: Function,
    given: Any,
    peer: int,
    tag: int = 0,
) -> queues.Transfer:
    """Starts a send or a receive. A rank's send to itself is copied once its receive is there."""
    __tracebackhide__ = True
    [tensor] = given
    # NCCL moves a dense tensor as it lies in memory.
    in_memory = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if peer != group.rank():
        handle = queues.Transfer([method(group, [in_memory], peer, tag)], outputs=given)
        known.queue.transfers.append(handle)
        known.transfers += 1
        return handle
    known.to_itself[operation].append(in_memory)
    if known.to_itself["send"] and known.to_itself["recv"]:
        with queues.unseen():
            room = known.to_itself["recv"].popleft()
            room.data.copy_(known.to_itself["send"].popleft().reshape(room.shape))
    return queues.Transfer([], outputs=given)


def _coalescing(method: Function) -> Function:
    """Wraps the start or the end of a batch of calls, which are simply made one by one."""

    def call(group: dist.ProcessGroup, device: Any) -> Any:
        if group not in groups:
            return method(group, device)
        queue = groups[group].queue
        return queues.Transfer([*queue.collectives, *queue.transfers])

    return call


def _counting_no_transfers(count: Function) -> Function:
    """Wraps a group's sequence number, to leave out sends and receives as NCCL's does."""

    def count_collectives(group: dist.ProcessGroup) -> int:
        known = groups.get(group) if callers.sees_cuda() else None
        return int(count(group)) - (known.transfers if known else 0)

    return count_collectives


def _waiting_in_order(wait: Function) -> Function:
    """Wraps `Work.wait`, so that a group's earlier collectives complete first."""

    def wait_in_order(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        queues.complete_those_ahead(work, *args, **kwargs)
        return wait(work, *args, **kwargs)

    return wait_in_order
