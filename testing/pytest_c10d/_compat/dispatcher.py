"""The parts of torch's dispatcher that the tracer uses. tests/framework/_compat checks them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.utils._python_dispatch as modes

from . import torch_api

Around = Callable[[Callable[[], Any], tuple[Any, ...]], Any]
"""A wrapper that gets a function to run the operator, and the positional arguments."""

# This is the last key before the backend's own, so tensor subclasses and modes have had their turn.
_KEY = torch._C.DispatchKey.BackendSelect
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)
_META = torch._C.DispatchKey.Meta
Future = torch._C.Future


def operators(namespace: str) -> dict[str, Any]:
    """Returns the default overload of each operator in a namespace, by the operator's name."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return {
        name: getattr(getattr(torch.ops, namespace), name).default
        for space, _, name in names
        if space == namespace and "." not in name
    }


def parameters(operator: Any) -> list[str]:
    """Returns the names of an operator's parameters, in order."""
    return [argument.name for argument in operator._schema.arguments]


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    """Returns the library for a namespace's kernels. It is cached, since they end when it does."""
    return torch.library.Library(namespace, "IMPL")


def add_kernel(operator: Any, around: Around) -> None:
    """Sends each call of an operator through `around`, just before the backend's own kernel."""

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True

        def proceed() -> Any:
            __tracebackhide__ = True
            return operator._handle.redispatch_boxed(keys & _BELOW, *args, **kwargs)

        # A compiler's dry run reaches no backend.
        return proceed() if keys.has(_META) else around(proceed, args)

    torch_api.hide_from_dynamo(kernel)
    _library(operator.namespace).impl(operator, kernel, _KEY.name, with_keyset=True)


def unbox_group(boxed: Any) -> dist.ProcessGroup:
    """Returns the Python process group for the boxed group in an operator's arguments."""
    return dist.ProcessGroup.unbox(boxed)


def unbox_work(result: Any) -> dist.Work:
    """Returns the Python handle for the boxed `Work` in an operator's result."""
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def unbox_reduce_op(boxed: Any) -> int | None:
    """Returns the number of a boxed reduce op, or None if the operator has no reduce op."""
    return None if boxed is None else int(boxed.op())


Observer = Callable[[Any, Any, Any, Any], None]
"""A callback that gets an operator, its arguments, its keywords and its result."""
Use = Literal["read", "write", "view"]


class _Observing(modes.TorchDispatchMode):
    """A dispatch mode that shows each call to an observer, and that `torch.compile` overlooks."""

    supports_higher_order_operators = True

    def __init__(self, observe: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observe = observe

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # With True, torch would import dynamo.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        result = func(*args, **(kwargs or {}))
        self._observe(func, args, kwargs or {}, result)
        return result


torch_api.hide_from_dynamo(_Observing.__torch_dispatch__)


@contextlib.contextmanager
def observing(observe: Observer) -> Iterator[None]:
    """Shows `observe` each operator that runs in the block.

    The observing mode goes beneath the test's own modes, which may begin and end at other times.
    """
    mode = _Observing(observe)
    _set_modes([mode, *modes._get_current_dispatch_mode_stack()])
    try:
        yield
    finally:
        _set_modes([one for one in modes._get_current_dispatch_mode_stack() if one is not mode])


def _set_modes(stack: list[Any]) -> None:
    while torch._C._len_torch_dispatch_stack():
        modes._pop_mode()
    for mode in stack:
        modes._push_mode(mode)


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_observed() -> bool:
    """Tells whether this thread is inside `observing`."""
    return any(isinstance(mode, _Observing) for mode in modes._get_current_dispatch_mode_stack())


@functools.cache
def uses(operator: Any) -> tuple[str, list[tuple[int, str, Use]]]:
    """Returns an operator's name, and how it uses each tensor whose memory it may touch.

    Each tensor has its position among the arguments, its keyword and its use. An operator that is
    of no interest, such as a collective, has an empty name and no tensors.
    """
    schema = getattr(operator, "_schema", None)
    if schema is None or operator.namespace in ("c10d", "prim", "profiler"):
        return "", []
    if torch.Tag.inplace_view in operator.tags:
        return "", []
    found: list[tuple[int, str, Use]] = []
    for position, argument in enumerate(schema.arguments):
        if "Tensor" in str(argument.type):
            alias = argument.alias_info
            use: Use
            if alias is None:
                use = "read"
            elif alias.is_write:
                use = "write"
            else:
                use = "view"
            found.append((position, argument.name, use))
    return schema.name.partition("::")[2].replace("_local_scalar_dense", "item"), found


def is_view_of(result: Any, tensor: torch.Tensor) -> bool:
    """Tells whether `result` shares memory with `tensor`.

    A result that is not a plain strided tensor counts as a view.
    """
    if type(result) is not torch.Tensor or result.layout != torch.strided:
        return True
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    return any(is_alias(result, inner) for inner in plain_tensors(tensor))


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the tensor itself, or the tensors that a subclass such as DTensor wraps.

    For a fake tensor the list is empty.
    """
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [t for one in inner if isinstance(one, torch.Tensor) for t in plain_tensors(one)]
    return [] if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) else [tensor]
