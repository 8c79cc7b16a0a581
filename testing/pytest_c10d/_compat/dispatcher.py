"""torch's dispatcher, as far as the tracer uses it. tests/framework/_compat checks it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import torch_api

Around = Callable[[Callable[[], Any], tuple[Any, ...]], Any]
"""Gets what runs the operator, and its positional arguments."""

# The last key before the backend's own: tensor subclasses and modes have had their turn.
_KEY = torch._C.DispatchKey.BackendSelect
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)
_META = torch._C.DispatchKey.Meta


def operators(namespace: str) -> dict[str, Any]:
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return {
        name: getattr(getattr(torch.ops, namespace), name).default
        for space, _, name in names
        if space == namespace and "." not in name
    }


def parameters(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


class Kernels:
    """Python functions around operators, for as long as this object lives."""

    def __init__(self) -> None:
        self._libraries = {
            name: torch.library.Library(name, "IMPL") for name in ("c10d", "_c10d_functional")
        }

    def add(self, operator: Any, around: Around) -> None:
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True

            def proceed() -> Any:
                __tracebackhide__ = True
                return operator._handle.redispatch_boxed(keys & _BELOW, *args, **kwargs)

            # A compiler's dry run reaches no backend.
            return proceed() if keys.has(_META) else around(proceed, args)

        torch_api.hide_from_dynamo(kernel)
        self._libraries[operator.namespace].impl(operator, kernel, _KEY.name, with_keyset=True)


def unbox_group(boxed: Any) -> Any:
    return dist.ProcessGroup.unbox(boxed)


def unbox_work(result: Any) -> Any:
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def unbox_reduce_op(boxed: Any) -> int | None:
    return None if boxed is None else int(boxed.op())
