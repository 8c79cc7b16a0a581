"""Sees which environment variables are read as modules load, and where."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..protocol.orders import Environment
from ..protocol.template import ALL_VARIABLES, is_torchs_own

_RUNNERS = ("_pytest", "pluggy", "pytest_c10d", "xdist", "pytest_cov", "coverage")
_Environ = type(os.environ)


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
    """`on_read` gets the name, or `ALL_VARIABLES` for a loop over them, and the reader's frame."""

    def tell(name: str) -> None:
        frame: FrameType | None = sys._getframe(2)
        # `os.getenv`, `in` and the like.
        while frame and _package(frame) in sys.stdlib_module_names:
            # A copy of the whole environment is passed on, and not acted on.
            if frame.f_code.co_name == "copy" or _package(frame) == "subprocess":
                return
            frame = frame.f_back
        if frame and _package(frame) not in _RUNNERS:
            on_read(name, frame)

    def getting(get: Any) -> Any:
        return lambda self, name: tell(name) or get(self, name)  # type: ignore[func-returns-value]

    def looping(loop: Any) -> Any:
        return lambda self: tell(ALL_VARIABLES) or loop(self)  # type: ignore[func-returns-value]

    with replacing(_Environ, "__getitem__", getting), replacing(_Environ, "__iter__", looping):
        yield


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


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
