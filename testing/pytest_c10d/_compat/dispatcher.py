"""torch's dispatcher, as far as the tracer uses it. tests/framework/_compat checks it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.utils._python_dispatch as modes

from . import torch_api

Around = Callable[[Callable[[], Any], tuple[Any, ...]], Any]
"""Gets what runs the operator, and its positional arguments."""

# The last key before the backend's own: tensor subclasses and modes have had their turn.
_KEY = torch._C.DispatchKey.BackendSelect
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)
_META = torch._C.DispatchKey.Meta
Future = torch._C.Future


def operators(namespace: str) -> dict[str, Any]:
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return {
        name: getattr(getattr(torch.ops, namespace), name).default
        for space, _, name in names
        if space == namespace and "." not in name
    }


def parameters(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


@functools.cache
def _library(namespace: str) -> Any:
    """Its kernels last as long as it does."""
    return torch.library.Library(namespace, "IMPL")


def add_kernel(operator: Any, around: Around) -> None:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True

        def proceed() -> Any:
            __tracebackhide__ = True
            return operator._handle.redispatch_boxed(keys & _BELOW, *args, **kwargs)

        # A compiler's dry run reaches no backend.
        return proceed() if keys.has(_META) else around(proceed, args)

    torch_api.hide_from_dynamo(kernel)
    _library(operator.namespace).impl(operator, kernel, _KEY.name, with_keyset=True)


def unbox_group(boxed: Any) -> Any:
    return dist.ProcessGroup.unbox(boxed)


def unbox_work(result: Any) -> Any:
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def unbox_reduce_op(boxed: Any) -> int | None:
    return None if boxed is None else int(boxed.op())


Observer = Callable[[Any, Any, Any, Any], None]
"""Gets an operator, its arguments, its keywords and its result."""
Use = Literal["read", "write", "view"]


class _Observing(modes.TorchDispatchMode):
    """A mode that changes nothing, and that `torch.compile` overlooks."""

    supports_higher_order_operators = True

    def __init__(self, observe: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observe = observe

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # That would import dynamo.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        result = func(*args, **(kwargs or {}))
        self._observe(func, args, kwargs or {}, result)
        return result


torch_api.hide_from_dynamo(_Observing.__torch_dispatch__)


@contextlib.contextmanager
def observing(observe: Observer) -> Iterator[None]:
    """Beneath the test's own modes, which may begin and end at other times."""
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
    return any(isinstance(mode, _Observing) for mode in modes._get_current_dispatch_mode_stack())


@functools.cache
def uses(operator: Any) -> tuple[str, list[tuple[int, str, Use]]]:
    """Its name, and the position, keyword and use of each tensor whose memory it may touch."""
    schema = getattr(operator, "_schema", None)
    if schema is None or operator.namespace in ("c10d", "prim", "profiler"):
        return "", []
    if torch.Tag.inplace_view in operator.tags:
        return "", []
    found: list[tuple[int, str, Use]] = []
    for position, argument in enumerate(schema.arguments):
        if "Tensor" in str(argument.type):
            alias = argument.alias_info
            use: Use = "read" if alias is None else "write" if alias.is_write else "view"
            found.append((position, argument.name, use))
    return schema.name.partition("::")[2].replace("_local_scalar_dense", "item"), found


def is_view_of(result: Any, tensor: torch.Tensor) -> bool:
    if type(result) is not torch.Tensor or result.layout != torch.strided:
        return True
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    return any(is_alias(result, inner) for inner in plain_tensors(tensor))


def plain_tensors(tensor: Any) -> list[torch.Tensor]:
    """The tensor itself, or those that a subclass such as DTensor wraps. None of a fake one."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [t for one in inner if isinstance(one, torch.Tensor) for t in plain_tensors(one)]
    return [] if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) else [tensor]
