"""Wraps the methods of torch's groups, handles and stores, so that the tracer hears of calls."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._compat import dispatcher, patches, torch_api
from .._compat.patches import Method, Wrap
from .accounts import Wait
from .arguments import METHODS, Reader
from .operators import Operators
from .tracer import Tracer

WORK_OVERRIDES: dict[str, Wrap] = {}
"""The wrappers, by method name, that a handle class written in Python gets besides `wait`'s."""
_STORES = ("FileStore", "HashStore", "PrefixStore", "TCPStore")
_STORE_WAITS = ("barrier", "get", "multi_get", "queue_pop", "wait")


@functools.cache
def install() -> Tracer:
    """Returns the process's tracer, and wraps torch's methods on the first call.

    Forks inherit both.
    """
    tracer = Tracer()
    _Hooks(tracer).install()
    Operators(tracer).install()
    return tracer


@functools.cache
def install_for_the_rules() -> None:
    """Wraps `get_backend`, so that a backend name which the program passes on can be recognised."""
    patches.watch_get_backend(install().name_backend)


class _Hooks:
    """The wrappers of the methods through which every call from Python passes, and every wait."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._seen: set[type] = {dist.ProcessGroup, dist.Work, type(None), object}
        self._group_methods: dict[str, Wrap] = {
            name: functools.partial(self._traced_call, op, read)
            for name, (op, read) in METHODS.items()
        } | {"shutdown": self._traced_end, "abort": self._traced_end}

    def install(self) -> None:
        for name, wrap in self._group_methods.items():
            if hasattr(dist.ProcessGroup, name):
                patches.wrap_method(dist.ProcessGroup, name, wrap)
        patches.wrap_method(dist.ProcessGroup, "split_group", self._traced_split)
        patches.wrap_method(dist.Work, "wait", self._traced_wait)
        patches.wrap_method(dispatcher.Future, "wait", self._traced_future)
        in_a_store = functools.partial(self._as_wait, self._tracer.begin_store_wait)
        for store, name in itertools.product(_STORES, _STORE_WAITS):
            if hasattr(getattr(dist, store, None), name):
                patches.wrap_method(getattr(dist, store), name, in_a_store)
        patches.watch_group_making(self._tracer.begin_group, self._end_making)

    def _wrap_overrides(self, cls: type, methods: dict[str, Wrap]) -> None:
        """Wraps those of `methods` that `cls` or its bases override in Python, once per class."""
        for ancestor in cls.__mro__:
            if ancestor in self._seen:
                continue
            self._seen.add(ancestor)
            for name, wrap in methods.items():
                if inspect.isfunction(vars(ancestor).get(name)):
                    patches.replace(ancestor, name, functools.partial(_wrapped, wrap))

    def _traced_call(self, op: str, read: Reader, method: Method) -> Method:
        tracer = self._tracer
        seen = self._seen

        def traced(group: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            given = (*args, *kwargs.values()) if kwargs else args
            # Readers go by position, so a call with several keywords in any order is not read.
            wait = tracer.begin_call(group, op, read if len(kwargs) < 2 else lambda *_: {}, given)
            if wait is None:
                return method(group, *args, **kwargs)
            try:
                work = method(group, *args, **kwargs)
            except BaseException:
                tracer.fail_call(group, wait)
                raise
            handle = tracer.end_call(group, wait, work, given)
            if type(work) not in seen:
                self._wrap_overrides(type(work), {"wait": self._traced_wait, **WORK_OVERRIDES})
            return handle

        torch_api.hide_from_dynamo(traced)
        return traced

    def _traced_wait(self, method: Method) -> Method:
        return self._as_wait(self._tracer.begin_wait, method)

    def _as_wait(
        self, begin: Callable[[Any, tuple[Any, ...]], Wait | None], method: Method
    ) -> Method:
        tracer = self._tracer

        def traced(work: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            wait = begin(work, (*args, *kwargs.values()) if kwargs else args)
            if wait is None:
                return method(work, *args, **kwargs)
            raised = True
            try:
                result = method(work, *args, **kwargs)
                raised = False
            finally:
                tracer.end_wait(wait, raised=raised)
            return result

        torch_api.hide_from_dynamo(traced)
        return traced

    def _traced_future(self, method: Method) -> Method:
        """Wraps `Future.wait`, to tell the tracer when a future raises.

        The wrapper's frame also shows the sampler that the thread is inside torch.
        """

        def wait(future: Any) -> Any:
            __tracebackhide__ = True
            try:
                return method(future)
            except Exception:
                self._tracer.fail_future()
                raise

        torch_api.hide_from_dynamo(wait)
        return wait

    def _traced_end(self, method: Method) -> Method:
        def traced(group: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            self._tracer.end_of_group(group)
            return method(group, *args, **kwargs)

        return traced

    def _traced_split(self, method: Method) -> Method:
        def traced(parent: Any, ranks: list[int], *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            made = method(parent, ranks, *args, **kwargs)
            self._tracer.add_split(parent, ranks, made)
            return made

        return traced

    def _end_making(self, wait: Wait, made: object) -> None:
        group = made if isinstance(made, dist.ProcessGroup) else None
        if group is not None:
            self._wrap_overrides(type(group), self._group_methods)
        # C++ reaches a backend written in Python through the methods just wrapped.
        in_python = inspect.isfunction(getattr(type(group), "allreduce", None))
        self._tracer.end_group(wait, group, sees_every_call=in_python)


def _wrapped(wrap: Wrap, method: Method) -> Method:
    return functools.wraps(method)(wrap(method))
