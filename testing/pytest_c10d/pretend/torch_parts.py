"""The parts of torch, outside `torch.cuda`, that take a device: AMP, files, loaders, compilers."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._compat.patches import replace
from ..early.import_hooks import when_imported
from . import callers, errors, generators, gpus, places, streams

Function = Callable[..., Any]
Change = Callable[[dict[str, Any]], object]
"""A function that gets a call's arguments by name, with defaults, and changes them in place."""

_CUDA_VERSION = "12.8"


def with_arguments(change: Change) -> Callable[[Function], Function]:
    """Returns a decorator that lets `change` see and alter each call's arguments first."""

    def wrap(function: Function) -> Function:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def changed(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            change(call.arguments)
            return function(*call.args, **call.kwargs)

        return changed

    return wrap


def install() -> None:
    """Patches the parts of torch that take a device, other than `cuda` and `distributed`."""
    _install_facts()
    _install_mixed_precision()
    _install_files()
    _stand_in("Generator", generators.OnAGpu, generators.make)
    _stand_in("Stream", streams.Stream, _on_a_gpu_or_real(streams.Stream, torch.Stream))
    _stand_in("Event", streams.Event, _on_a_gpu_or_real(_event, torch.Event))
    for owner in (torch, torch.random):
        replace(owner, "get_rng_state", generators.getting_all_states)
        replace(owner, "set_rng_state", generators.setting_all_states)
    replace(torch, "from_numpy", _giving_a_host_tensor)
    replace(torch, "set_default_tensor_type", with_arguments(_refuse_a_cuda_default))
    replace(torch.utils.data.dataloader._BaseDataLoaderIter, "__init__", _without_pinning)
    replace(torch.nn.DataParallel, "__init__", refusing("torch.nn.DataParallel"))
    replace(torch, "compile", _compiling_nothing)
    when_imported("torch._dynamo", lambda _: torch.compiler.set_stance("force_eager"))
    when_imported("torch.utils.cpp_extension", _refuse_cuda_extensions)
    when_imported("triton.runtime.jit", _refuse_triton)


def _install_facts() -> None:
    """Has torch report a CUDA build to the user's code, and no accelerator to its own code."""
    torch.version.cuda = torch.version.cuda or _CUDA_VERSION
    # On a CUDA build, torch would put its barriers and streams on a real GPU.
    replace(torch._C, "_get_accelerator", lambda _: lambda *args: torch.device("cpu"))
    replace(torch.backends.cuda, "is_built", lambda _: callers.answering(lambda: True, False))

    def with_cuda_by_default(get: Function) -> Function:
        return lambda device=None: get("cuda" if device is None and callers.sees_cuda() else device)

    replace(torch, "get_device_module", with_cuda_by_default)


def _install_mixed_precision() -> None:
    """Has the CPU's autocast and `GradScaler` stand in for CUDA's."""

    def autocast_on_the_cpu(given: dict[str, Any]) -> None:
        if given["device_type"] == "cuda":
            outer = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
            given["device_type"] = "cpu"
            given["dtype"] = given["dtype"] or outer or torch.float16
            given["enabled"] = given["enabled"] and given["dtype"] != torch.float32

    def on_the_cpu(name: str) -> Change:
        def change(given: dict[str, Any]) -> None:
            # In torch 2.16, GradScaler's default is None, which stands for the accelerator.
            if given[name] is None or gpus.is_named_by(given[name]):
                given[name] = "cpu"

        return change

    def asking_of_the_cpu(ask: Function) -> Function:
        return lambda device_type="cuda": ask("cpu" if device_type == "cuda" else device_type)

    replace(torch.autocast, "__init__", with_arguments(autocast_on_the_cpu))
    replace(torch.amp.GradScaler, "__init__", with_arguments(on_the_cpu("device")))
    replace(torch.amp.autocast_mode, "_cast", with_arguments(on_the_cpu("device_type")))
    replace(torch, "is_autocast_enabled", asking_of_the_cpu)
    replace(torch, "get_autocast_dtype", asking_of_the_cpu)
    replace(torch, "get_autocast_gpu_dtype", lambda _: torch.get_autocast_dtype)


def _install_files() -> None:
    """Has a saved file name each tensor's GPU, as a real file does, and load onto that GPU."""

    def location_of(storage: Any) -> str | None:
        place = places.of_storage(storage)
        # The runner reads its own files, and the ranks' values, where there is no pretence.
        return str(place.device) if place and place.is_gpu and not callers.is_the_runner() else None

    def restore(storage: Any, location: str) -> Any:
        __tracebackhide__ = True
        if not gpus.is_named_by(location):
            return None
        places.put_storage(storage, places.gpu(location))
        return storage

    def moving(move: Function) -> Function:
        def moved(storage: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
            is_pretended = gpus.is_named_by(device)
            return (
                restore(storage.clone(), device)
                if is_pretended
                else move(storage, device, *args, **kwargs)
            )

        return moved

    torch.serialization.register_package(0, location_of, restore)
    replace(torch.storage, "_to", moving)


def _stand_in(name: str, pretended: type, make: Function) -> None:
    """Replaces a C++ class of torch by a subclass that makes its instances with `make`.

    The name must stay a class, so that programs can derive from it and use it in `isinstance`.
    """
    real = getattr(torch, name)

    class Meta(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return (make if cls is stand_in else super().__call__)(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return (
                isinstance(value, (real, pretended))
                if cls is stand_in
                else super().__instancecheck__(value)
            )

    stand_in = Meta(name, (real,), {"__module__": "torch"})
    replace(torch, name, lambda _: stand_in)


def _on_a_gpu_or_real(pretended: Function, real: Function) -> Function:
    """Returns a factory that calls `pretended` if a GPU is meant, and otherwise `real`."""

    def make(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        device = args[0] if args else kwargs.get("device")
        is_pretended = callers.sees_cuda() if device is None else gpus.is_named_by(device)
        return (pretended if is_pretended else real)(*args, **kwargs)

    return make


def _event(device: Any = None, **kwargs: Any) -> streams.Event:
    return streams.Event(**kwargs)


def _giving_a_host_tensor(make: Function) -> Function:
    """Wraps a factory whose calls no mode sees, to note that its tensors are on the host."""

    def made(*args: Any, **kwargs: Any) -> Any:
        tensor = make(*args, **kwargs)
        places.put(tensor, places.HOST)
        return tensor

    return made


def _refuse_a_cuda_default(given: dict[str, Any]) -> None:
    if "cuda" in str(given["t"]):
        errors.refuse("set_default_tensor_type with a CUDA type")


def _without_pinning(begin: Function) -> Function:
    """Wraps the start of a pass over a loader, to turn its `pin_memory` off for that moment.

    The loader would otherwise warn that there is no accelerator.
    """

    def begin_unpinned(iterator: object, loader: "torch.utils.data.DataLoader[Any]") -> None:
        is_pinning = loader.pin_memory
        loader.pin_memory = False
        try:
            begin(iterator, loader)
        finally:
            loader.pin_memory = is_pinning

    return begin_unpinned


def refusing(what: str) -> Callable[[Function], Function]:
    """Returns a decorator that makes a function refuse each call, as a use of `what`."""
    return with_arguments(lambda given: errors.refuse(what))


def _compiling_nothing(compile_: Function) -> Function:
    """Wraps `torch.compile`, to say once that compiled code runs eagerly."""

    @functools.cache
    def say_once() -> None:
        print("c10d: on pretend GPUs, what torch.compile is given runs eagerly", file=sys.stderr)

    return with_arguments(lambda given: say_once())(compile_)


def _refuse_cuda_extensions(module: Any) -> None:
    def look(given: dict[str, Any]) -> None:
        sources = [given["sources"]] if isinstance(given["sources"], str) else given["sources"]
        if given["with_cuda"] or any(str(path).endswith(".cu") for path in sources):
            errors.refuse(f"the CUDA extension {given['name']}")

    replace(module, "_jit_compile", with_arguments(look))


def _refuse_triton(module: Any) -> None:
    def run(kernel: Any, *args: Any, **kwargs: Any) -> None:
        errors.refuse(f"the Triton kernel {kernel.__name__}")

    replace(module.JITFunction, "run", lambda _: run)
