"""Sees which environment variables are read as modules load, and where."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..protocol.orders import Environment
from ..protocol.template import ANY_ENDING, is_torchs_own

_RUNNERS = ("_pytest", "pluggy", "pytest_c10d", "xdist", "pytest_cov", "coverage")
_Environ = type(os.environ)
_real_get, _real_loop = _Environ.__getitem__, _Environ.__iter__
_watchers: list[Callable[[str, FrameType], None]] = []


def apply(changes: Environment) -> None:
    for name, text in changes:
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text


@contextlib.contextmanager
def replacing(owner: object, name: str, make: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, make(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def watching(on_read: Callable[[str, FrameType], None]) -> Iterator[None]:
    """`on_read` gets the name, or a loop's pattern, and the reader's frame."""
    _watchers.append(on_read)
    try:
        with (
            replacing(_Environ, "__getitem__", lambda _: _get),
            replacing(_Environ, "__iter__", lambda _: _loop),
        ):
            yield
    finally:
        _watchers.remove(on_read)


def _get(environ: Any, name: str) -> Any:
    # `items()` fetches every value, and its loop says which it wants.
    if (caller := sys._getframe(1)).f_code.co_name != "__iter__":
        _tell(name, caller)
    return _real_get(environ, name)


def _loop(environ: Any) -> Iterator[Any]:
    names = _real_loop(environ)
    if environ is os.environ and (first := _TellingName(next(names, ""))):
        yield first
        for prefix in first.prefixes or ("",):
            _tell(prefix + ANY_ENDING, sys._getframe(1))
    yield from names


def _tell(name: str, frame: FrameType | None) -> None:
    # `os.getenv`, `in` and the like.
    while frame and _package(frame) in sys.stdlib_module_names:
        # A copy of the whole environment is passed on, and not acted on.
        if frame.f_code.co_name == "copy" or _package(frame) == "subprocess":
            return
        frame = frame.f_back
    if frame and _package(frame) not in _RUNNERS:
        for on_read in _watchers:
            on_read(name, frame)


class _TellingName(str):
    """A variable's name that shows by which prefixes a loop picks the names."""

    prefixes: tuple[str, ...] = ()

    def startswith(self, prefix: Any, *more: Any) -> bool:
        self.prefixes += (prefix,) if isinstance(prefix, str) else prefix
        return super().startswith(prefix, *more)


def is_by_torch(reader: FrameType) -> bool:
    """Those that torch itself reads are known by their names. Its test helpers read others."""
    module = str(reader.f_globals.get("__name__"))
    return is_torchs_own(module) and not module.startswith("torch.testing._internal")


def is_loading(frame: FrameType | None) -> bool:
    """Whether a module's top level has led to this frame."""
    while frame and _package(frame) not in _RUNNERS:
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False


def loaded(frame: FrameType | None) -> tuple[str, ...]:
    """In order, the modules that can be imported without those that are loading at this frame."""
    loading = []
    while frame:
        if frame.f_code.co_name == "<module>":
            loading.append(f"{frame.f_globals.get('__name__')}.")
        frame = frame.f_back
    prefixes = tuple(loading)
    return tuple(name for name in sys.modules if not f"{name}.".startswith(prefixes))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
