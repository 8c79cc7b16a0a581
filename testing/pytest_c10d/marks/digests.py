import hashlib
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


class Digests:
    """Gives short texts that are the same for equal values in any process.

    A pickle would not do: it holds addresses, and a set's order.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, object]] = {}
        """By id. The value is kept, so that no other gets its id."""

    def of(self, value: object) -> str:
        if type(value) in (int, float, bool, complex, type(None)):
            return hex(value) if type(value) is int else repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = ("a cycle", value)
            try:
                parts = self._parts(value)
            except Exception:
                # Such as a proxy that is not bound yet. Only its marks tell it from its siblings.
                parts = ""
            digest = hashlib.sha256(type(value).__name__.encode())
            digest.update(
                parts.encode(errors="backslashreplace") if isinstance(parts, str) else parts
            )
            self._known[id(value)] = (digest.hexdigest()[:16], value)
        return self._known[id(value)][0]

    def _parts(self, value: Any) -> str | bytes:
        kind, torch = type(value), sys.modules.get("torch")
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
    """Nothing for a function that its module has by name, since the name says which it is."""
    if "<" not in function.__qualname__:
        return ()
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return function.__code__, cells, function.__defaults__, function.__kwdefaults__


def _elements(tensor: Any) -> bytes:
    torch = sys.modules["torch"]
    try:
        flat = tensor.detach().to_dense().cpu().reshape(-1).clone()
        return bytes(flat.view(torch.uint8).numpy())
    except (RuntimeError, TypeError):
        return repr(tensor).encode()


def _state(value: Any) -> object:
    """What pickle would store of it, or else what it shows."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return getattr(value, "__dict__", None) or _ADDRESS.sub("", repr(value))
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
