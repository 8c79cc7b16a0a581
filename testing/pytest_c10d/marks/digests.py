"""Digests of tests' parameters, by which processes find out whether they have equal values."""

import hashlib
import re
import sys
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


class Digests:
    """A maker of digests, which are short texts that are the same for equal values in any process.

    A pickle would not do, since it holds addresses and depends on the order of a set.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, object]] = {}
        """The digest of each value, by id. The value is kept, so that its id is not reused."""

    def of(self, value: object) -> str:
        """Returns the digest of a value."""
        if type(value) in (int, float, bool, complex, type(None)):
            return hex(value) if type(value) is int else repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = ("a cycle", value)
            try:
                parts = self._parts(value)
            except Exception:
                # The value cannot be read, like a proxy that is not bound yet. Only marks then
                # tell its test from the function's other tests.
                parts = ""
            digest = hashlib.sha256(type(value).__name__.encode())
            digest.update(
                parts.encode(errors="backslashreplace") if isinstance(parts, str) else parts
            )
            self._known[id(value)] = (digest.hexdigest()[:16], value)
        return self._known[id(value)][0]

    def _parts(self, value: Any) -> str | bytes:
        """Returns the content that is hashed to make a value's digest."""
        kind = type(value)
        torch = sys.modules.get("torch")
        if kind in (str, bytes):
            return value  # type: ignore[no-any-return]
        if kind in (list, tuple):
            return ",".join(map(self.of, value))
        if kind is dict:
            return self.of(list(value.items()))
        if issubclass(kind, (set, frozenset)):
            return ",".join(sorted(map(self.of, value)))
        if issubclass(kind, (type, types.ModuleType)):
            return str(getattr(value, "__qualname__" if issubclass(kind, type) else "__name__"))
        if kind is types.CodeType:
            return self.of((value.co_firstlineno, value.co_code, value.co_names, value.co_consts))
        if kind is types.FunctionType:
            return self.of((value.__qualname__, value.__module__, *_captured_by(value)))
        if torch and issubclass(kind, torch.Tensor):
            return f"{value.dtype} {value.shape} {value.device}".encode() + _elements(value)
        return self.of(_state(value))


def _captured_by(function: types.FunctionType) -> tuple[object, ...]:
    """Returns the code, closure and defaults of a lambda or a nested function.

    For any other function the result is empty, since its name says which function it is.
    """
    if "<" not in function.__qualname__:
        return ()
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return function.__code__, cells, function.__defaults__, function.__kwdefaults__


def _elements(tensor: "Tensor") -> bytes:
    """Returns the bytes of a tensor's elements, or of its `repr` if they cannot be read."""
    torch = sys.modules["torch"]
    try:
        flat = tensor.detach().to_dense().cpu().reshape(-1).clone()
        return bytes(flat.view(torch.uint8).numpy())
    except (RuntimeError, TypeError):
        return repr(tensor).encode()


def _state(value: Any) -> object:
    """Returns the state that pickle would store for a value, or else its attributes or `repr`."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return getattr(value, "__dict__", None) or _ADDRESS.sub("", repr(value))
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
