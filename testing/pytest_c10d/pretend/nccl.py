"""Groups that ask for NCCL. They are made on gloo, keep NCCL's name, and refuse what NCCL would."""

import collections
import functools
import inspect
import os
import types
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from .._compat import dispatcher, patches, torch_api
from ..backends import machine
from ..backends.nccl import NCCL
from ..tracing import accounts
from ..tracing.arguments import METHODS, Reader
from ..tracing.rules.arguments import tensors_in
from . import callers, collectives, errors, gpus, places, queues, tensors
from .places import Lately
from .torch_parts import Function, refusing, with_arguments

_CPU = torch.device("cpu")
_AS_GLOO_HAS_THEM = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
)
_groups: "weakref.WeakKeyDictionary[Any, _Group]" = weakref.WeakKeyDictionary()


class _Group:
    """What this rank knows of a group that has asked for NCCL."""

    def __init__(self, store: Any, rank: int, takes_the_cpu: bool) -> None:
        self.takes_the_cpu = takes_the_cpu
        self.transfers = 0
        self.queue = queues.Queue()
        self.to_itself: dict[str, collections.deque[Tensor]] = collections.defaultdict(
            collections.deque
        )
        self._store, self._rank = store, rank
        self._gpus: list[int] = []

    def use(self, index: int) -> None:
        """Claims a GPU in the group's store, since NCCL takes no two ranks on one."""
        __tracebackhide__ = True
        if index in self._gpus:
            return
        machine, number = os.environ.get("GROUP_RANK", "0"), gpus.visible()[index]
        # A rank's second GPU is in another communicator.
        key = f"pretend/{len(self._gpus)}/{machine}/{number}"
        owner = int(self._store.compare_set(key, "", str(self._rank)))
        if owner != self._rank:
            first, second = sorted((owner, self._rank))
            raise errors.as_on_gpus(
                f"Duplicate GPU detected: ranks {first} and {second} of the group are both on GPU "
                f"{number}. Give each its own, with torch.cuda.set_device(LOCAL_RANK) and tensors "
                "on that device",
                dist.DistBackendError,
            )
        self._gpus.append(index)


def install() -> None:
    c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    patches.replace(c10d, "_new_process_group_helper", _making_on_gloo)
    patches.replace(c10d, "_get_object_coll_device", _staging_on_the_gpu)
    for module in (dist, c10d):
        patches.replace(module, "split_group", with_arguments(_split_as_gloo))
        if hasattr(module, "shrink_group"):
            patches.replace(module, "shrink_group", refusing("shrink_group"))
    patches.replace(c10d, "_get_split_source", lambda _: lambda group: None)
    for module in (dist, c10d):
        module.is_nccl_available = callers.answering(lambda: True, False)  # type: ignore[attr-defined]
        if not hasattr(module, "ProcessGroupNCCL"):
            module.ProcessGroupNCCL = _ProcessGroupNCCL  # type: ignore[attr-defined]
    wrap = functools.partial(patches.wrap_method, is_innermost=True)
    for name, (operation, read) in METHODS.items():
        if hasattr(dist.ProcessGroup, name):
            wrap(dist.ProcessGroup, name, functools.partial(_as_on_nccl, operation, read))
    wrap(dist.ProcessGroup, "_start_coalescing", _coalescing)
    wrap(dist.ProcessGroup, "_end_coalescing", _coalescing)
    wrap(dist.ProcessGroup, "_get_backend", _hiding_gloo)
    wrap(dist.ProcessGroup, "split_group", _splitting)
    wrap(dist.ProcessGroup, "_register_on_completion_hook", _refusing_hooks)
    wrap(dist.ProcessGroup, "abort", _aborting)
    wrap(dist.ProcessGroup, "_get_sequence_number_for_group", _counting_no_transfers)
    wrap(dist.Work, "wait", _waiting_in_order)
    for name, operator in dispatcher.operators("_c10d_functional").items():
        if name != "wait_tensor":
            tensors.handlers[operator] = tensors.handlers[operator.overloadpacket] = _functional
    accounts.Pretence.is_on_nccl = _is_on_nccl


class _ProcessGroupNCCL:
    """Stands in on a CPU build, where programs still make options for their groups."""

    class Options(types.SimpleNamespace):
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            config = types.SimpleNamespace()
            super().__init__(is_high_priority_stream=is_high_priority_stream, config=config)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        errors.refuse("a ProcessGroupNCCL that is made by hand")


def _making_on_gloo(make: Function) -> Function:
    signature = inspect.signature(make)

    @functools.wraps(make)
    def make_on_gloo(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        asked, device = given["backend"], given.get("device_id")
        if not given["global_ranks_in_group"]:
            Lately.gpu, Lately.shards_on_gpus = None, False
        # With GPUs, a group that names no backend has NCCL alone.
        name = "nccl" if asked == "undefined" and gpus.visible() else str(asked).lower()
        bound = gpus.index_of(device) if gpus.is_named_by(device) else None
        if bound is not None:
            given["device_id"] = None
        if "nccl" not in name:
            return make(*call.args, **call.kwargs)
        given.update(backend=dist.Backend("gloo"), backend_options=None)
        group, store = make(*call.args, **call.kwargs)
        if isinstance(group, dist.ProcessGroup):
            c10d._world.pg_map[group] = (asked, store)
            c10d._world.pg_backend_config[group] = name if ":" in name else "cuda:nccl"
            _groups[group] = _Group(store, group.rank(), "cpu:" in name)
            if bound is not None:
                _groups[group].use(bound)
                group.bound_device_id = torch.device("cuda", bound)
        return group, store

    return make_on_gloo


def _staging_on_the_gpu(find: Function) -> Function:
    def find_device(group: Any = None) -> Any:
        known = _groups.get(group or c10d._get_default_group())
        return "cuda" if known and not known.takes_the_cpu else find(group)

    return find_device


def _is_on_nccl(group: Any, arguments: Sequence[Any]) -> bool:
    known = _groups.get(group)
    if known is None or not known.takes_the_cpu:
        return known is not None
    return any(places.of(tensor).is_gpu for tensor in tensors_in(arguments))


def admit(group: Any, what: str, given: Sequence[Tensor]) -> bool:
    """Tells whether NCCL would get these tensors. It raises where NCCL would refuse them."""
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
    for place in sure or set(map(places.of, given[:1])):
        if place.index is not None:
            _groups[group].use(place.index)
    return True


def _functional(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Checks a functional collective, which reaches its group from C++."""
    __tracebackhide__ = True
    for group in list(_groups):
        if any(one is group or (type(one) is str and one == group.group_name) for one in args[-2:]):
            admit(group, func.__name__.partition(".")[0], tensors_in(args))
    return tensors.compute(func, args, kwargs)


def _as_on_nccl(operation: str, read: Reader, method: Function) -> Function:
    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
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
            known = _groups[group]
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


def _prepare_barrier(group: Any, options: Any = None) -> None:
    __tracebackhide__ = True
    if options is None:
        return
    if group in _groups and not _groups[group].takes_the_cpu:
        for index in options.device_ids:
            _groups[group].use(gpus.index_of(index))
    options.device = _CPU


def _refuse_what_nccl_lacks(operation: str, facts: dict[str, Any], buffers: list[Tensor]) -> None:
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
    """Tells whether gloo's own call does what NCCL's does. All ranks must get one answer."""
    is_a_sum = operation == "all_reduce" and facts["reduce_op"] == "SUM"
    return tensor.dtype in _AS_GLOO_HAS_THEM and (is_a_sum or operation == "broadcast")


def _on_gloo(method: Function, tensor: Tensor, options: Any) -> Any:
    __tracebackhide__ = True
    if tensor.is_contiguous():
        return method([tensor], options)
    with queues.unseen():
        copy = tensor.contiguous()
    return queues.Handle([method([copy], options)], lambda: tensor.data.copy_(copy), [tensor])


def _transfer(
    known: _Group, group: Any, operation: str, method: Function, given: Any, peer: int, tag: int = 0
) -> queues.Transfer:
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
    """Wraps the start and the end of a batch. Its calls are simply made one by one."""

    def call(group: Any, device: Any) -> Any:
        if group not in _groups:
            return method(group, device)
        queue = _groups[group].queue
        return queues.Transfer([*queue.collectives, *queue.transfers])

    return call


def _split_as_gloo(given: dict[str, Any]) -> None:
    __tracebackhide__ = True
    if (given["parent_pg"] or dist.group.WORLD) in _groups:
        if not machine.splits_on_a_cpu():
            errors.refuse("split_group before torch 2.16")
        given["pg_options"] = None


def _splitting(split: Function) -> Function:
    def split_on_gloo(parent: Any, ranks: Sequence[int], **arguments: Any) -> Any:
        __tracebackhide__ = True
        group = split(parent, ranks, **arguments)
        if parent in _groups and group is not None:
            takes_the_cpu = _groups[parent].takes_the_cpu
            _groups[group] = _Group(group.get_group_store(), group.rank(), takes_the_cpu)
        return group

    return split_on_gloo


def _refusing_hooks(register: Function) -> Function:
    return lambda group, hook: (
        errors.refuse("NCCL's completion hooks") if group in _groups else register(group, hook)
    )


def _aborting(abort: Function) -> Function:
    def free_stuck_calls(group: Any) -> None:
        if known := _groups.get(group):
            known.queue = queues.Queue()
            torch_api.close_gloos_connections(group)
        abort(group)

    return free_stuck_calls


def _counting_no_transfers(count: Function) -> Function:
    def count_collectives(group: Any) -> int:
        known = _groups.get(group) if callers.sees_cuda() else None
        return int(count(group)) - (known.transfers if known else 0)

    return count_collectives


def _hiding_gloo(method: Function) -> Function:
    def get_backend(group: Any, device: Any) -> Any:
        __tracebackhide__ = True
        if group in _groups and gpus.is_named_by(device) and callers.sees_cuda():
            errors.refuse("the ProcessGroupNCCL inside a group")
        return method(group, device)

    return get_backend


def _waiting_in_order(wait: Function) -> Function:
    def wait_in_order(work: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        queues.complete_those_ahead(work, *args, **kwargs)
        return wait(work, *args, **kwargs)

    return wait_in_order
