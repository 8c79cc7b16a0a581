"""The patches of torch. `replace` installs each, and fails if torch has dropped the name.

The tracer wraps methods of groups, handles, futures and stores, the making of groups and of DDP
models, and for NCCL's rules a few readers of tensors. To follow training it wraps `Join`, backward
passes, loaders, and the making and calling of modules. A rank also gets the runner's rendezvous and
debugger, and a program gets a name for the profiler's thread. `--c10d-adopt` replaces how
`torch.multiprocessing` and torch's harness start processes. The patches for pretend GPUs are in
`pretend/`.
"""

import functools
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

from . import frames
from .torch_api import hide_from_dynamo

if TYPE_CHECKING:
    from datetime import timedelta

    from torch.distributed import Store
    from torch.nn import Module

Method = Callable[..., Any]
Wrap = Callable[[Method], Method]

_GROUP_MAKER = "_new_process_group_helper"
"""The function in `distributed_c10d` that every rank calls for every group, even the default."""
installed: list[tuple[object, str]] = []
_before_ddp: list[Callable[[], None]] = []


def replace(owner: object, name: str, make: Callable[[Any], Any]) -> None:
    """Replaces an attribute of `owner` with what `make` returns when given the original."""
    setattr(owner, name, make(getattr(owner, name)))
    installed.append((owner, name))


def wrap_method(cls: type, name: str, wrap: Wrap, *, is_innermost: bool = False) -> None:
    """Wraps a method of a class that is written in C++. Subclasses keep the original method.

    The new wrapper goes around any earlier wrappers, or inside them if `is_innermost` is set.
    """
    hide_from_dynamo(_OnlyForTheClassItself.__get__)
    if not isinstance(vars(cls).get(name), _OnlyForTheClassItself):
        replace(cls, name, lambda _: _OnlyForTheClassItself(cls, name))
    vars(cls)[name].add(wrap, is_innermost)


class _OnlyForTheClassItself:
    """A descriptor that wraps a method for a class's own instances, and not for subclasses.

    C++ would mistake the wrapper on a subclass for an override, and call it without end.
    """

    def __init__(self, cls: type, name: str) -> None:
        self._cls = cls
        self._original = getattr(cls, name)
        self._wrapped = self._original
        self._descriptor = inspect.getattr_static(cls, name)
        self._wraps: list[Wrap] = []

    def add(self, wrap: Wrap, is_innermost: bool) -> None:
        self._wraps.insert(0 if is_innermost else len(self._wraps), wrap)
        self._wrapped = self._original
        for one in self._wraps:
            self._wrapped = one(self._wrapped)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if type(instance) is self._cls:
            return types.MethodType(self._wrapped, instance)
        return self._descriptor.__get__(instance, owner)


def watch_group_making(begin: Callable[..., Any], end: Callable[[Any, Any], object]) -> None:
    """Calls `begin` before torch makes any process group, and `end` afterwards.

    `begin` gets the group's name, global ranks, size, this process's rank in it, timeout, store,
    backend and description. `end` gets the result of `begin` and the group, which is None if making
    it raised.
    """
    make = getattr(_c10d(), _GROUP_MAKER)
    signature = inspect.signature(make)
    names = (
        "group_name",
        "global_ranks_in_group",
        "group_size",
        "group_rank",
        "timeout",
        "store",
        "backend",
        "group_desc",
    )

    def watched(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        begun = begin(*map(signature.bind(*args, **kwargs).arguments.get, names))
        made = [None]
        try:
            made = make(*args, **kwargs)
            return made
        finally:
            end(begun, made[0])

    replace(_c10d(), _GROUP_MAKER, functools.partial(functools.update_wrapper, watched))


def watch_default_groups(made: Callable[[int], object]) -> None:
    """Calls `made` with the size of each default group, once that group has been made."""
    watch_group_making(
        lambda name, ranks, size, *rest: None if ranks else size,
        lambda size, group: size and group is not None and made(size),
    )


def around_default_groups(prepare: Callable[[], None], around: Method) -> None:
    """Calls `prepare` before each default group is made, and then has `around` make the group.

    `prepare` may patch the making of groups further. `around` gets a function that makes the group,
    and the group's size, rank, store and backend.
    """
    module = _c10d()
    inner = getattr(module, _GROUP_MAKER)
    signature = inspect.signature(inner)

    @functools.wraps(inner)
    def outermost(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        nonlocal inner
        given = signature.bind(*args, **kwargs).arguments
        if given["global_ranks_in_group"]:
            return inner(*args, **kwargs)
        # Whatever `prepare` patches must go beneath this wrapper, to be a part of this very call.
        present = getattr(module, _GROUP_MAKER)
        setattr(module, _GROUP_MAKER, inner)
        try:
            prepare()
        finally:
            inner = getattr(module, _GROUP_MAKER)
            setattr(module, _GROUP_MAKER, present)
        facts = map(given.get, ("group_size", "group_rank", "store", "backend"))
        return around(functools.partial(inner, *args, **kwargs), *facts)

    replace(module, _GROUP_MAKER, lambda _: outermost)


def watch_ddp_making(begin: Callable[[], None]) -> None:
    """Calls `begin` before each `DistributedDataParallel` model is made."""
    model = sys.modules["torch"].nn.parallel.DistributedDataParallel
    _before_ddp.append(begin)
    if len(_before_ddp) > 1:
        return

    # `__new__` is wrapped because the warnings of a wrapped `__init__` would point at the wrapper.
    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        for one in _before_ddp:
            one()
        return super(model, cls).__new__(cls)

    hide_from_dynamo(new)
    new.__wrapped__ = model.__init__  # type: ignore[attr-defined]
    replace(model, "__new__", lambda _: staticmethod(new))


def watch_joins(passed: Callable[[], None]) -> None:
    """Calls `passed` after DDP's `join` or any other `Join` is entered, and after it is left."""

    def then_tell(method: Method) -> Method:
        def told(*args: Any) -> Any:
            __tracebackhide__ = True
            try:
                return method(*args)
            finally:
                passed()

        return told

    for name in ("__enter__", "__exit__"):
        replace(sys.modules["torch.distributed.algorithms.join"].Join, name, then_tell)


def around_backward(around: Callable[[Any], AbstractContextManager[Any]]) -> None:
    """Runs each backward pass inside the context manager that `around` returns.

    `around` gets the tensors that the pass starts from.
    """

    def wrap(run: Method) -> Method:
        def backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with around(outputs):
                return run(outputs, *args, **kwargs)

        hide_from_dynamo(around)
        return backward

    replace(sys.modules["torch.autograd"], "_engine_run_backward", wrap)


def watch_module_making(made: Callable[["Module"], object]) -> None:
    """Calls `made` with each new `nn.Module`, and with each copy of a module."""

    def wrap(method: Method) -> Method:
        @functools.wraps(method)
        def making(module: "Module", /, *args: Any, **kwargs: Any) -> None:
            method(module, *args, **kwargs)
            if not torch.compiler.is_compiling():
                made(module)

        return making

    torch = sys.modules["torch"]
    for name in ("__init__", "__setstate__"):
        replace(torch.nn.Module, name, wrap)


def around_model_calls(around: Callable[["Module", object], AbstractContextManager[Any]]) -> None:
    """Runs each outermost call of an `nn.Module` inside the context manager that `around` returns.

    `around` gets the module and its arguments. Calls from inside another module are left alone.
    """
    torch = sys.modules["torch"]
    inside = threading.local()

    def enter(stack: ExitStack, module: "Module", arguments: object) -> None:
        stack.enter_context(around(module, arguments))
        inside.is_so = True
        stack.callback(delattr, inside, "is_so")

    def wrap(call: Method) -> Method:
        def _call_impl(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if torch.compiler.is_compiling() or hasattr(inside, "is_so"):
                return call(module, *args, **kwargs)
            with ExitStack() as stack:
                enter(stack, module, (args, kwargs))
                return call(module, *args, **kwargs)

        return _call_impl

    hide_from_dynamo(enter)
    replace(torch.nn.Module, "_call_impl", wrap)


def watch_loading(begin: Callable[[], None]) -> None:
    """Calls `begin` as each pass over a DataLoader begins."""

    def wrap(iterate: Method) -> Method:
        def __iter__(loader: Any) -> Any:
            begin()
            return iterate(loader)

        return __iter__

    replace(sys.modules["torch.utils.data"].DataLoader, "__iter__", wrap)


def watch_fetching(wrap: Callable[[Any], Any]) -> None:
    """Has each DataLoader that reads by index read from `wrap(dataset)` instead of its dataset."""

    def wrapped(init: Method) -> Method:
        return lambda fetcher, dataset, *rest: init(fetcher, wrap(dataset), *rest)

    replace(sys.modules["torch.utils.data._utils.fetch"]._MapDatasetFetcher, "__init__", wrapped)


def watch_checkpoints(saver: Any, saved: Callable[[Any, str], object]) -> None:
    """Calls `saved` with the state and the path of each checkpoint that ranks save together.

    `saver` is torch's module that saves checkpoints. The call comes before the saving.
    """
    signature = inspect.signature(saver._save_state_dict)

    def wrap(save: Method) -> Method:
        def save_and_tell(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            given = signature.bind(*args, **kwargs).arguments
            if given.get("use_collectives", True) and not given.get("no_dist"):
                saved(given["state_dict"], str(getattr(given["storage_writer"], "path", "")))
            return save(*args, **kwargs)

        return save_and_tell

    replace(saver, "_save_state_dict", wrap)


def limit_loss_scales(limit: float, limited: Callable[[], None]) -> None:
    """Has each GradScaler start at `limit` if it would start higher, and then calls `limited`."""

    def wrap(begin: Method) -> Method:
        def begin_lower(scaler: Any, device: Any) -> None:
            if scaler._init_scale > limit:
                scaler._init_scale = limit
                limited()
            begin(scaler, device)

        return begin_lower

    replace(sys.modules["torch.amp"].GradScaler, "_lazy_init_scale_growth_tracker", wrap)


def watch_get_backend(answer: Callable[[Any, str], str]) -> None:
    """Has `dist.get_backend` return what `answer` makes of the group and its backend's name."""

    def new(make: Method, cls: type, name: str) -> Any:
        value = make(cls, name)
        caller = sys._getframe(1)
        is_asked = caller.f_code.co_name == "get_backend" and caller.f_globals is vars(_c10d())
        return answer(frames.group_asked_about(caller), value) if is_asked else value

    # `get_backend` itself is not replaced, since a test's module may have imported it by name.
    replace(_c10d().Backend, "__new__", lambda make: staticmethod(functools.partial(new, make)))


def watch_rendezvous(find: Callable[[int], Any]) -> None:
    """Lets `find` supply the store of each env:// or tcp:// rendezvous.

    `find` gets the port, and returns a store, or None to have torch make the store as usual.
    """

    def create_store(make: Method, host: str, port: int, *args: Any, **more: Any) -> Any:
        __tracebackhide__ = True
        store = find(port)
        return make(host, port, *args, **more) if store is None else store

    module = sys.modules["torch.distributed.rendezvous"]
    replace(module, "_create_c10d_store", lambda make: functools.partial(create_store, make))
    # Otherwise code that picks a port of its own would wait for an agent to serve that port.
    replace(module, "_torchelastic_use_agent_store", lambda _: lambda: False)


def replace_debugger(make: Callable[[], Any]) -> None:
    """Has `torch.distributed.breakpoint` use the debugger that `make` returns.

    torch's private name for its debugger differs between releases.
    """
    dist = sys.modules["torch.distributed"]
    for name in vars(dist).keys() & {"_make_distributed_pdb", "_DistributedPdb"}:
        replace(dist, name, lambda _: make)


def keep_gloo_on_loopback() -> None:
    """Has new gloo groups listen on loopback on Windows, where no variable can ask for that."""
    if sys.platform != "win32" or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    module = _c10d()
    gloo = module.ProcessGroupGloo
    make = getattr(module, _GROUP_MAKER)

    class Bound(gloo):  # type: ignore[misc, valid-type]
        """A gloo group that listens on loopback."""

        def __init__(
            self, store: "Store", rank: int, size: int, timeout: "timedelta", **more: Any
        ) -> None:
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname="127.0.0.1")]
            options._timeout = timeout
            # Further keywords, such as enable_reconfigure, become options. An unknown keyword
            # raises, so that it is not lost.
            for name, value in more.items():
                setattr(options, name, value)
            super().__init__(store, rank, size, options)

    def make_bound(*args: Any, **kwargs: Any) -> Any:
        # The class is replaced only during this call, because torch also uses the name to
        # recognise gloo groups that C++ hands back.
        module.ProcessGroupGloo = Bound
        try:
            return make(*args, **kwargs)
        finally:
            module.ProcessGroupGloo = gloo

    replace(module, _GROUP_MAKER, functools.partial(functools.update_wrapper, make_bound))


def _c10d() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]
