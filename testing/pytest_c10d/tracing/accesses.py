"""Tells the rule checker of each read and write of a tensor, and of whatever completes a call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from .._compat import dispatcher, patches, torch_api
from .._compat.patches import Method, Wrap
from ..unpatched import Real
from . import hooks
from .rules.arguments import tensors_in
from .rules.checker import RuleChecker
from .tracer import Tracer

# Operators with these prefixes take a tensor only for its shape, or return an undeclared view.
_NO_ACCESS = ("new_", "sym_", "is_", "record_stream", "_unsafe_view", "unsafe_", "wait_tensor")
# Operators with these prefixes touch only the elements that an index picks.
_PARTLY = ("index", "_index", "embedding", "gather", "scatter_", "take", "masked_", "put_")
# These methods read a tensor's memory without passing through torch's dispatcher.
_READERS = ("tolist", "numpy", "__repr__", "__reduce_ex__")
_FUTURE_USES = ("then", "add_done_callback", "value", "done", "wait")


@contextlib.contextmanager
def watched(tracer: Tracer) -> Iterator[None]:
    """Reports tensor accesses to the checker, in this thread and the backward passes it starts.

    Nothing is reported unless the rule `in-flight` is on.
    """
    checker = tracer.checker
    if checker is None or "in-flight" not in checker.rules:
        yield
        return
    _install(tracer)

    def observe(operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        current = tracer.checker
        # An access from inside a traced call is the backend's own work on that call.
        if current and current.flights and Real.thread_id() not in tracer.waits:
            _observe(current, operator, args, kwargs, result)

    with dispatcher.observing(observe):
        yield


def _observe(checker: RuleChecker, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Tells the checker which tensors one operator has read or written."""
    name, uses = dispatcher.uses(operator)
    if name.startswith(_NO_ACCESS) or name.endswith("_like"):
        return
    for position, keyword, use in uses:
        tensors = tensors_in(args[position] if position < len(args) else kwargs.get(keyword))
        # A view reads nothing, but `reshape`, `contiguous` and `to` copy when they have to.
        if tensors and not (use == "view" and dispatcher.is_view_of(result, tensors[0])):
            partly = position == 0 and name.startswith(_PARTLY)
            checker.on_access(name, tensors, writes=use == "write", partly=partly)


@functools.cache
def _install(tracer: Tracer) -> None:
    """Wraps the methods that read a tensor without the dispatcher, or that complete a call."""

    def telling(tell: Callable[..., None], *, before: bool = False) -> Wrap:
        def wrap(method: Method) -> Method:
            @functools.wraps(method)
            def told(*args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                if before and tracer.checker:
                    tell(tracer.checker, *args[:1])
                result = method(*args, **kwargs)
                if not before and tracer.checker:
                    tell(tracer.checker, *args[:1], result=result)
                return result

            torch_api.hide_from_dynamo(told)
            return told

        return wrap

    def read(name: str, checker: RuleChecker, tensor: torch.Tensor) -> None:
        if checker.flights and dispatcher.is_observed() and Real.thread_id() not in tracer.waits:
            checker.on_access(name.strip("_"), [tensor], writes=False)

    def polled(checker: RuleChecker, work: Any, result: bool) -> None:
        if result and (call := tracer.call_of(work)):
            checker.on_wait(call)

    def gave_future(checker: RuleChecker, work: Any, result: Any) -> None:
        if call := tracer.call_of(work):
            # A communication hook hands its future to DDP, which waits for it in C++.
            if dispatcher.is_in_backward():
                checker.on_wait(call)
            else:
                checker.on_future(call)

    def used_future(checker: RuleChecker, future: Any) -> None:
        # Futures get chained and collected, so any future may stand for any call that gave one.
        checker.complete(lambda flight: flight.has_future)

    def synchronized(checker: RuleChecker, *device: Any) -> None:
        checker.complete(lambda flight: True)

    for name in _READERS:
        patches.replace(torch.Tensor, name, telling(functools.partial(read, name), before=True))
    for name in _FUTURE_USES:
        patches.wrap_method(dispatcher.Future, name, telling(used_future, before=True))
    for name, tell in (("is_completed", polled), ("get_future", gave_future)):
        patches.wrap_method(dist.Work, name, telling(tell))
        hooks.WORK_OVERRIDES[name] = telling(tell)
    patches.replace(torch.cpu, "synchronize", telling(synchronized, before=True))
