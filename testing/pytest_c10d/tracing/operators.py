"""Traces the calls that C++ makes, at the point where they pass through torch's dispatcher.

Tracing there also slows Python's calls by a few microseconds, so it begins only with a process's
first DDP model or functional collective.
"""

import functools
import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from .._compat import dispatcher, patches
from ..unpatched import Real, unpatched
from .arguments import METHODS
from .tracer import Tracer

# Each name, without a trailing underscore, is also a `ProcessGroup` method with the same arguments.
_OPERATORS = (
    "allreduce_",
    "allreduce_coalesced_",
    "broadcast_",
    "allgather_",
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
    "alltoall_base_",
    "send",
    "recv_",
)
_OPTIONS = ("reduce_op", "root_rank", "sparse_indices", "root_tensor", "async_op", "timeout")


class Operators:
    """The kernels that are added to torch's dispatcher to tell the tracer of calls from C++."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._waiting = {n: op for n, op in dispatcher.operators("c10d").items() if n in _OPERATORS}
        """The operators that have not been given a kernel yet, by name."""
        self._functional: set[int] = set()
        """The threads that are inside a functional collective."""

    def install(self) -> None:
        """Arranges for tracing to begin at the first functional collective or DDP model."""
        for name, operator in dispatcher.operators("_c10d_functional").items():
            if name != "wait_tensor":
                dispatcher.add_kernel(operator, self._around_functional)
        patches.watch_ddp_making(self._begin)

    def _begin(self) -> None:
        while self._waiting:
            name, operator = self._waiting.popitem()
            around = functools.partial(self._around_call, name, dispatcher.parameters(operator))
            with unpatched():
                dispatcher.add_kernel(operator, around)

    def _around_functional(self, proceed: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        self._begin()
        self._functional.add(Real.thread_id())
        try:
            return proceed()
        finally:
            self._functional.discard(Real.thread_id())

    def _around_call(
        self, name: str, parameters: list[str], proceed: Callable[[], Any], args: tuple[Any, ...]
    ) -> Any:
        __tracebackhide__ = True
        tracer = self._tracer
        thread = Real.thread_id()
        if thread in tracer.waits:
            return proceed()
        given = dict(zip(parameters, args, strict=False))
        group = dispatcher.unbox_group(given.pop("process_group"))
        options = types.SimpleNamespace(
            reduceOp=dispatcher.unbox_reduce_op(given.get("reduce_op")),
            rootRank=given.get("root_rank"),
            asyncOp=given.get("async_op", True),
            timeout=timedelta(milliseconds=given.get("timeout", 0)),
        )
        plain = (*(value for key, value in given.items() if key not in _OPTIONS), options)
        wait = tracer.begin_call(
            group, *METHODS[name.removesuffix("_")], plain, is_functional=thread in self._functional
        )
        assert wait is not None
        try:
            result = proceed()
        except BaseException:
            tracer.fail_call(group, wait)
            raise
        tracer.end_call(group, wait, dispatcher.unbox_work(result), plain, from_cpp=True)
        return result
