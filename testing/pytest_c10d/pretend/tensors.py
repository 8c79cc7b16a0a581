"""The torch function mode that gives each operation's results a place, and checks its operands."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._device as default_device
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from .._compat import patches
from . import errors, generators, gpus, moving, places
from .places import HOST, Place

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""A function that runs one of torch's, given that function, its arguments and its keywords."""

_RANDOM = re.compile(
    r"dropout|^rand|^normal|(normal|uniform|random|exponential|geometric|cauchy)_$|bernoulli"
    r"|multinomial|poisson|binomial|gamma$|dirichlet|gumbel|rrelu|attention|^(lstm|gru|rnn_\w+)$"
)
# These functions take tensors from several places, on real GPUs too. The result is where the first
# tensor is.
_MIXING = re.compile(
    r"^(_foreach_)?copy_$|_as_?$|_like$|^new|^is_(same|set)|^__set(item)?__$|^index_put|ctc_loss"
    r"|^_pa(ck|d)_pa|^(lstm|gru|rnn_\w+)$|split$|^(backward|grad)$|shallow_copy|^module_load$"
    r"|^(broadcast_tensors|atleast_.d|result_type|view|reshape|expand|repeat|narrow|resize_)$"
)
# CUDA's autocast runs these in float32, and the CPU's does not.
_IN_FLOAT32 = re.compile(
    r"^(sum|prod|cumsum|cumprod|(log_)?softmax|softmin|softplus|logsumexp|(layer|group|rms)_norm"
    r"|norm|normalize|renorm|dist|cosine_similarity|__r?pow__|pow|exp|expm1|log(10|2|1p)?|rsqrt"
    r"|reciprocal|acos|asin|cosh|sinh|tan|erfinv)$"
)
_QUESTIONS = ("shape", "dtype", "ndim", "requires_grad", "layout", "is_leaf", "is_sparse")
_PLAIN_METHODS = ("dim", "size", "numel", "stride", "untyped_storage", "item", "is_contiguous")
handlers: dict[Any, Handler] = {}
"""The handler of each of torch's functions. A missing one is chosen by the function's name."""


class _Mode(TorchFunctionMode):
    """The torch function mode that passes each call to its handler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        handle = handlers.get(func) or handlers.setdefault(func, _handler_for(func))
        return handle(func, args, kwargs or {})


_MODE = _Mode()


def install() -> None:
    """Turns the mode on in this thread, in new threads, and in backward passes."""
    handlers.update(moving.HANDLERS)
    handlers.update((getattr(Tensor, name).__get__, _pass_on) for name in _QUESTIONS)
    handlers.update((getattr(Tensor, name), _pass_on) for name in _PLAIN_METHODS)
    handlers.update(dict.fromkeys(default_device._device_constructors(), _construct))
    handlers[Tensor.__getitem__] = _index
    handlers[torch.nn.functional.scaled_dot_product_attention] = _attend
    # A mode is off while it handles a call, and `backward` is such a call.
    patches.around_backward(lambda _: _mode_on())
    patches.replace(threading.Thread, "start", _starting_with_the_mode)
    torch.overrides._push_mode(_MODE)


@contextlib.contextmanager
def _mode_on() -> Iterator[None]:
    is_on = _MODE in torch.overrides._get_current_function_mode_stack()
    with contextlib.nullcontext() if is_on else _MODE:
        yield


def _starting_with_the_mode(start: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps `Thread.start`, so that a new thread runs with the mode on."""

    def start_with_the_mode(thread: Any) -> None:
        def run() -> None:
            del thread.run
            with _mode_on():
                thread.run()

        if "run" not in vars(thread):
            thread.run = run
        start(thread)

    return start_with_the_mode


def _handler_for(func: Any) -> Handler:
    """Chooses the handler of a function that has none yet, by its module and its name."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if str(getattr(func, "__module__", "")).startswith("torch.distributed"):
        # A distributed call's tensors are checked by its group.
        return _pass_on
    if name == "numpy":
        # The method is recognized by its name, since NCCL's rules may wrap it later.
        return moving.to_numpy
    if _IN_FLOAT32.search(name):
        return _widen_under_autocast
    is_random = bool(_RANDOM.search(name))
    may_mix = bool(_MIXING.search(name))
    if is_random or may_mix:
        return functools.partial(compute, is_random=is_random, may_mix=may_mix)
    return compute


def _pass_on(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    return func(*args, **kwargs)


def compute(
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_random: bool = False,
    may_mix: bool = False,
) -> Any:
    """Runs an operation where its operands are, or on the device that it names."""
    __tracebackhide__ = True
    operands = _tensors_in((*args, *kwargs.values()) if kwargs else args)
    if kwargs.get("device") is not None:
        place = places.named_by(kwargs["device"])
        kwargs = kwargs | {"device": "cpu"} if place else kwargs
    elif places.is_sharding():
        place = _loosen(operands)
    else:
        place = _common_place(func, operands[:1] if may_mix else operands)
    return _run_at(place, func, args, kwargs, is_random)


def _construct(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs a factory, such as `torch.zeros`, and gives the new tensor its place.

    A tensor among the arguments is a size or is data, and may be in any place.
    """
    __tracebackhide__ = True
    device = kwargs.get("device")
    device = default_device.CURRENT_DEVICE if device is None else device
    is_of_a_tensor = bool(args) and isinstance(args[0], Tensor)
    if is_of_a_tensor and func in (torch.as_tensor, torch.asarray):
        # These functions return the tensor itself if it is in the right place.
        source = args[0] if device is None else moving.to(Tensor.to, (args[0], device), {})
        return compute(func, (source, *args[1:]), kwargs | {"device": places.of(source).device})
    place: Place | None = HOST
    if device is not None:
        place = places.named_by(device)
        kwargs = kwargs | {"device": "cpu"} if place else kwargs
    elif kwargs.get("out") is not None:
        place = places.of(kwargs["out"])
    elif is_of_a_tensor and "tensor" in func.__name__:
        place = places.of(args[0])
    if place and place.is_gpu and func is torch.as_tensor:
        # `as_tensor` would share an array's memory, which a tensor on a GPU cannot do.
        func = torch.tensor
    return _run_at(place, func, args, kwargs, func.__name__.startswith("rand"))


def _index(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs `tensor[indices]`, and checks the places of indices that are on a GPU.

    CUDA copies indices from the host over, and reads a lone number from any place.
    """
    __tracebackhide__ = True
    tensor, *indices = _tensors_in(args)
    for index in indices:
        if places.of(index).is_gpu and index.dim():
            _common_place(func, [tensor, index])
    return _run_at(places.of(tensor), func, args, kwargs, False)


def _widen_under_autocast(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operation that CUDA's autocast would run in float32, widening its GPU operands."""
    __tracebackhide__ = True

    def widened(value: Any) -> Any:
        is_narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        if is_narrow and places.of(value).is_gpu:
            return compute(Tensor.float, (value,), {})
        return value

    if torch.is_autocast_enabled("cpu") and kwargs.get("dtype") is None and "out" not in kwargs:
        args = tuple(map(widened, args))
        kwargs = {name: widened(value) for name, value in kwargs.items()}
    return compute(func, args, kwargs)


def _attend(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs attention, with the unfused kernel if it is given DTensors.

    DTensor can shard CUDA's fused kernels, but not the CPU's.
    """
    __tracebackhide__ = True
    if not (args and hasattr(args[0], "device_mesh")):
        return compute(func, args, kwargs, is_random=True)
    from torch.distributed.tensor.experimental import implicit_replication

    # The causal mask is a plain tensor.
    with sdpa_kernel(SDPBackend.MATH), implicit_replication():
        return compute(func, args, kwargs, is_random=True)


def _run_at(
    place: Place | None, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_random: bool
) -> Any:
    """Runs a function with the random generator of `place`, and gives its results that place."""
    __tracebackhide__ = True
    is_pinned = kwargs.get("pin_memory")
    if is_pinned:
        kwargs = kwargs | {"pin_memory": False}
    if is_random and place and place.index is not None and kwargs.get("generator") is None:
        with generators.drawing_on(place.index, args[0] if args else kwargs.get("tensor")):
            result = func(*args, **kwargs)
    else:
        result = func(*args, **kwargs)
    if place:
        places.settle(result, place)
    return moving.pin(result) if is_pinned else result


def _tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors_in(value)
    return found


def _common_place(func: Any, operands: list[Tensor]) -> Place:
    """Returns the place of an operation's result, and raises if its operands are surely apart."""
    __tracebackhide__ = True
    first = places.of(operands[0]) if operands else HOST
    for tensor in operands[1:]:
        if places.of(tensor) is not first:
            return _heaviest_place(func, operands)
    return first


def _heaviest_place(func: Any, operands: list[Tensor]) -> Place:
    """Returns the place with the highest weight, among operands that differ in place.

    It raises if the operands are surely on different devices. A single number on the host goes with
    any device.
    """
    __tracebackhide__ = True
    known = [(places.of(tensor), tensor) for tensor in operands if not tensor.is_meta]
    sure = {place for place, tensor in known if place.is_sure and (place.is_gpu or tensor.dim())}
    if len(sure) > 1:
        first, second, *_ = sorted((str(place.device) for place in sure), reverse=True)
        raise errors.as_on_gpus(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{first} and {second}! They meet in {getattr(func, '__name__', func)}"
        )
    return max((place for place, _ in known), key=lambda place: place.weight, default=HOST)


def _loosen(operands: list[Tensor]) -> Place:
    """Marks the place of sharding code's host operands as a guess, and returns the result's place.

    On real GPUs, that code would have moved the operands. The result is guessed to be on the
    current GPU.
    """
    for tensor in operands:
        if places.of(tensor) is HOST:
            places.put(tensor, HOST.as_a_guess)
    return places.at(gpus.current(), False)
