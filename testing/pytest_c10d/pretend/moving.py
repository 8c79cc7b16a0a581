"""The handlers of torch's functions that ask where a tensor is, or that move a tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import callers, errors, gpus, places
from .places import HOST, Place

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_PINNED = "_c10d_is_pinned"


def to(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Runs `Tensor.to` on the CPU, and gives the result the place that was asked for."""
    __tracebackhide__ = True
    tensor, *rest = args
    first = rest[0] if rest else kwargs.get("device", kwargs.get("other", kwargs.get("tensor")))
    if isinstance(first, Tensor):
        place = None if first.is_meta else places.of(first)
    elif isinstance(first, (str, int, torch.device)):
        place = places.named_by(first)
        if place and rest:
            rest[0] = "cpu"
        elif place:
            kwargs = kwargs | {"device": "cpu"}
    else:
        place = places.of(tensor)
    return _arrive(tensor, func(tensor, *rest, **kwargs), place)


def _arrive(source: Tensor, result: Tensor, place: Place | None) -> Tensor:
    """Finishes a move to `place`, and returns the tensor that the caller gets.

    A move from the CPU to the CPU makes no copy, but a move between two devices must make one.
    """
    if place is None:
        return result
    if places.holder(result) is not places.holder(source):
        places.put(result, place)
        return result
    now = places.of(source)
    if now.index == place.index:
        places.settle(result, place)
        return result
    if not (callers.sees_cuda() or (now.is_sure and (place.is_sure or place.is_gpu))):
        # torch may count on getting the very tensor back.
        is_moved = place.is_gpu or place.is_sure
        places.put(result, (place if is_moved else now).as_a_guess)
        return result
    copy = result.clone()
    places.put(copy, place)
    return copy


def _cuda(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    __tracebackhide__ = True
    tensor = args[0]
    device = args[1] if args[1:] else kwargs.get("device")
    place = places.behind(device) or places.gpu(device)
    layout = kwargs.get("memory_format", torch.preserve_format)
    return _arrive(tensor, tensor.to("cpu", memory_format=layout), place)


def _cpu(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    __tracebackhide__ = True
    return _arrive(args[0], func(*args, **kwargs), HOST)


def _type_as(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    __tracebackhide__ = True
    return to(Tensor.to, (*args, *kwargs.values()), {})


def _type(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Runs `Tensor.type`, whose names, such as "torch.cuda.FloatTensor", have a device in them."""
    __tracebackhide__ = True
    tensor = args[0]
    wanted = args[1] if args[1:] else kwargs.get("dtype")
    place = places.of(tensor)
    if wanted is None:
        is_cuda = place.is_gpu and callers.sees_cuda()
        return func(tensor).replace("torch.", "torch.cuda.") if is_cuda else func(tensor)
    if not isinstance(wanted, torch.dtype):
        name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
        if ".cuda." in name:
            place = place if place.is_gpu else places.gpu()
        elif callers.sees_cuda():
            place = HOST
        wanted = name.replace(".cuda.", ".")
    return _arrive(tensor, func(tensor, wanted), place)


def _asking(answer: Callable[[Place], object]) -> Callable[[Any, Arguments, Keywords], Any]:
    """Returns a handler that answers from a tensor's place, if the caller is told of CUDA."""

    def ask(func: Any, args: Arguments, kwargs: Keywords) -> Any:
        is_pretended = callers.sees_cuda() and not args[0].is_meta
        return answer(places.of(args[0])) if is_pretended else func(*args)

    return ask


def _device(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Returns a tensor's `device`, as the caller is to see it."""
    if (real := func(*args)).type != "cpu":
        return real
    place = places.of(args[0])
    if place is HOST and places.is_sharding():
        # torch's sharding code asks in order to move the tensor, and will find nothing to do. So
        # the tensor is no longer sure to be on the host.
        place = HOST.as_a_guess
        places.put(args[0], place)
    return place.device if callers.sees_cuda() else place.for_torch


def _grad(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Returns a tensor's `grad`, and notes that the gradient is where the tensor is."""
    if (gradient := func(*args)) is not None:
        places.put(gradient, places.of(args[0]))
    return gradient


def _set_storage(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Runs `set_`, with which a tensor is rebuilt on a storage from a file or another process."""
    __tracebackhide__ = True
    place = places.of(args[0])
    result = func(*args, **kwargs)
    places.settle(result, place)
    return result


def to_numpy(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Converts a tensor to an array, or raises as CUDA does if the tensor is surely on a GPU."""
    __tracebackhide__ = True
    place = places.of(args[0])
    if place.is_gpu and place.is_sure and not kwargs.get("force") and callers.sees_cuda():
        text = f"can't convert {place.device} device type tensor to numpy. Use Tensor.cpu() first"
        raise errors.as_on_gpus(text, TypeError)
    return func(*args, **kwargs)


def _pin_memory(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    __tracebackhide__ = True
    tensor = args[0]
    place = places.of(tensor)
    if place.is_gpu and place.is_sure:
        text = f"cannot pin a tensor on {place.device}: only dense CPU tensors can be pinned"
        raise errors.as_on_gpus(text)
    return tensor if _is_pinned(func, args, kwargs) else pin(tensor.clone())


def pin(tensor: Tensor) -> Tensor:
    """Notes that a tensor is in the host's pinned memory, and returns the tensor."""
    places.put(tensor, HOST)
    setattr(places.holder(tensor), _PINNED, True)
    return tensor


def _is_pinned(func: Any, args: Arguments, kwargs: Keywords) -> bool:
    return hasattr(places.holder(args[0]), _PINNED)


def _make_device(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Runs `torch.device`. A bare number means a GPU, and a place's device keeps its identity."""
    __tracebackhide__ = True
    if len(args) == 1 and places.behind(args[0]):
        return args[0]
    return func("cuda", *args) if len(args) == 1 and type(args[0]) is int else func(*args, **kwargs)


def _parse_to(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Reads the arguments of `Module.to`, and keeps the identity of a place's device."""
    __tracebackhide__ = True
    first = args[0] if args else kwargs.get("device")
    if isinstance(first, Tensor) and not first.is_meta:
        return (places.of(first).device, *func(*args, **kwargs)[1:])
    if not (places.behind(first) or gpus.is_named_by(first)):
        return func(*args, **kwargs)
    rest = func("cpu", *args[1:], **kwargs) if args else func(**kwargs | {"device": "cpu"})
    return (_make_device(torch.device, (first,), {}), *rest[1:])


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


HANDLERS: dict[Any, Callable[[Any, Arguments, Keywords], Any]] = {
    _getter("device"): _device,
    _getter("is_cuda"): _asking(lambda place: place.is_gpu),
    _getter("is_cpu"): _asking(lambda place: not place.is_gpu),
    _getter("grad"): _grad,
    Tensor.get_device: _asking(lambda place: place.index if place.is_gpu else -1),
    Tensor.to: to,
    Tensor.cuda: _cuda,
    Tensor.cpu: _cpu,
    Tensor.type: _type,
    Tensor.type_as: _type_as,
    Tensor.set_: _set_storage,
    Tensor.__array__: to_numpy,
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: _is_pinned,
    torch.device: _make_device,
    torch._C._nn._parse_to: _parse_to,
}
"""The handler that the mode in `tensors` calls in place of each of these functions."""
