"""Replaces `torch.cuda` and `torch.accelerator`. Each public name is pretended or refused."""

import collections
import contextlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from . import errors, generators, gpus, places, queues, streams
from .callers import answering

NAME = "Pretend GPU"
CAPABILITY = (8, 0)
NCCL_VERSION = (2, 27, 5)
_BYTES = 80 * 2**30
_TENSOR_TYPES = {
    f"{name}Tensor": getattr(torch, f"{name}Tensor")
    for name in "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()  # noqa: SIM905
}


def _giving(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _of_a_gpu(make: Callable[[int], object]) -> Callable[..., Any]:
    """Returns a function that takes a device, and calls `make` with the index of that GPU.

    The function raises if there is no such GPU.
    """

    def ask(device: Any = None, *args: Any, **kwargs: Any) -> object:
        __tracebackhide__ = True
        return make(gpus.index_of(device))

    return ask


def _properties(index: int) -> object:
    return types.SimpleNamespace(
        name=NAME,
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        total_memory=_BYTES,
        multi_processor_count=108,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        L2_cache_size=40 * 2**20,
        gcnArchName=NAME,
        uuid=f"pretend-{gpus.visible()[index]}",
    )


def _synchronize(index: int) -> None:
    queues.wait_for_all()
    # NCCL's rules learn of a synchronization through this call.
    torch.cpu.synchronize()


def _set_state(new_state: torch.Tensor, device: Any = None) -> None:
    __tracebackhide__ = True
    generators.default(device).set_state(generators.on_the_host(new_state))


def _set_states(new_states: Any) -> None:
    __tracebackhide__ = True
    for index, state in enumerate(new_states):
        _set_state(state, index)


class _Generators:
    """The stand-in for `torch.cuda.default_generators`, which is a tuple in CUDA."""

    def __getitem__(self, index: int) -> torch.Generator:
        return generators.default(range(len(self))[index])

    def __len__(self) -> int:
        return len(gpus.visible())


class _TensorType(type):
    """The metaclass of the pretend tensor types, such as `torch.cuda.FloatTensor`."""

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        __tracebackhide__ = True
        tensor: torch.Tensor = _TENSOR_TYPES[cls.__name__](*args, **kwargs).clone()
        places.put(tensor, places.gpu(device))
        return tensor

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _TENSOR_TYPES[cls.__name__]) and places.of(value).is_gpu


_NOTHING = _giving(None)
_IN_BOTH: dict[str, object] = {
    "is_available": answering(lambda: bool(gpus.visible()), False),
    "device_count": answering(lambda: len(gpus.visible()), 0),
    "synchronize": _of_a_gpu(_synchronize),
    "current_stream": streams.current,
    "set_stream": streams.select,
    # Memory is not counted.
    "empty_cache": _NOTHING,
    "memory_stats": _of_a_gpu(lambda _: collections.defaultdict(int)),
    **dict.fromkeys(["memory_allocated", "max_memory_allocated"], _of_a_gpu(lambda _: 0)),
    **dict.fromkeys(["memory_reserved", "max_memory_reserved"], _of_a_gpu(lambda _: 0)),
    **dict.fromkeys(["reset_peak_memory_stats", "reset_accumulated_memory_stats"], _NOTHING),
}
PRETENDED: dict[str, dict[str, object]] = {
    "torch.cuda": {
        **_IN_BOTH,
        # Devices.
        "init": _of_a_gpu(lambda _: None),
        "is_initialized": answering(gpus.is_initialized, False),
        "current_device": gpus.index_of,
        "set_device": gpus.select,
        **dict.fromkeys(["device", "device_of"], streams.OnDevice),
        "get_device_name": _of_a_gpu(lambda _: NAME),
        "get_device_capability": _of_a_gpu(lambda _: CAPABILITY),
        "get_device_properties": _of_a_gpu(_properties),
        "get_arch_list": lambda: ["sm_{}{}".format(*CAPABILITY)],
        **dict.fromkeys(["is_bf16_supported", "is_tf32_supported"], _giving(True)),
        "can_device_access_peer": _giving(True),
        **{name: _TensorType(name, (), {"__module__": "torch.cuda"}) for name in _TENSOR_TYPES},
        # Streams.
        "Stream": streams.Stream,
        "Event": streams.Event,
        "default_stream": streams.default,
        **dict.fromkeys(["stream", "StreamContext"], streams.using),
        "is_current_stream_capturing": _giving(False),
        # Random numbers.
        "manual_seed": generators.seed_current,
        "manual_seed_all": generators.seed_all,
        "seed": lambda: generators.seed_current(torch.Generator().seed()),
        "seed_all": lambda: generators.seed_all(torch.Generator().seed()),
        "initial_seed": lambda: generators.default().initial_seed(),
        "get_rng_state": lambda device=None: generators.default(device).get_state(),
        "get_rng_state_all": lambda: [one.get_state() for one in iter(_Generators())],
        "set_rng_state": _set_state,
        "set_rng_state_all": _set_states,
        "default_generators": _Generators(),
        # Memory.
        "mem_get_info": _of_a_gpu(lambda _: (_BYTES, _BYTES)),
        "memory_summary": _of_a_gpu(lambda _: "The memory of a pretend GPU is not counted."),
        "get_allocator_backend": _giving("native"),
        **dict.fromkeys(["memory_cached", "max_memory_cached"], _of_a_gpu(lambda _: 0)),
        **dict.fromkeys(["reset_max_memory_allocated", "reset_max_memory_cached"], _NOTHING),
        **dict.fromkeys(["ipc_collect", "set_per_process_memory_fraction"], _NOTHING),
    },
    "torch.accelerator": {
        **_IN_BOTH,
        "current_accelerator": answering(_giving(torch.device("cuda")), None),
        **dict.fromkeys(["current_device_index", "current_device_idx"], gpus.index_of),
        **dict.fromkeys(["set_device_index", "set_device_idx"], gpus.select),
        "device_index": lambda index: streams.OnDevice(-1 if index is None else index),
        "get_memory_info": _of_a_gpu(lambda _: (_BYTES, _BYTES)),
        "empty_host_cache": _NOTHING,
    },
    "torch.cuda.nccl": {"version": _giving(NCCL_VERSION)},
    # Marks for a profiler, which change no result.
    "torch.cuda.nvtx": {
        **dict.fromkeys(["mark", "range_push", "range_pop", "range_start", "range_end"], _NOTHING),
        "range": contextlib.contextmanager(lambda *args, **kwargs: (yield)),
    },
    "torch.cuda.profiler": {},
}
"""For each of torch's modules, the names that are pretended, with their replacements."""


def install() -> None:
    """Puts the replacements of `PRETENDED` in place, and has the other public callables refuse."""
    # torch's argument parser calls `_lazy_init` for any "cuda", before a mode sees the call.
    torch.cuda._lazy_init = _NOTHING
    torch.cuda._lazy_call = answering(lambda call, **kwargs: call(), None)
    torch.cuda._sleep = _NOTHING
    # The argument parser of `record_stream` would refuse a pretend stream before a mode sees it.
    torch.Tensor.record_stream = _NOTHING  # type: ignore[method-assign]
    for module_name, table in PRETENDED.items():
        module = sys.modules[module_name]
        for name in refused_names(module):
            _refuse(getattr(module, name), f"{module_name}.{name}", module, name)
        for name in table.keys() & vars(module).keys():
            _replace(module, name, table[name])


def refused_names(module: types.ModuleType) -> list[str]:
    """Returns a module's public functions and classes that `PRETENDED` lacks, except exceptions."""
    public = {name: getattr(module, name) for name in module.__all__}
    return [
        name
        for name, value in public.items()
        if name not in PRETENDED[module.__name__] and callable(value)
        if not (inspect.isclass(value) and issubclass(value, BaseException))
    ]


def _refuse(original: Any, title: str, module: types.ModuleType, name: str) -> None:
    def refused(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        errors.refuse(title)

    # A class must stay a class, since libraries derive from it and annotate with it as they load.
    is_a_class = inspect.isclass(original)
    _replace(module, name, type(name, (), {"__init__": refused}) if is_a_class else refused)


def _replace(module: types.ModuleType, name: str, value: object) -> None:
    """Replaces a name in a module, and in the submodule that defines it, like `cuda.memory`."""
    original = getattr(module, name)
    home = str(getattr(original, "__module__", ""))
    for owner in (module, sys.modules[home] if home.startswith(module.__name__) else module):
        if getattr(owner, name, None) is original:
            setattr(owner, name, value)
