"""Tells whether a value, or anything that it holds, has changed."""

import contextlib
import gc
import io
import logging
import socket
import threading
import types
import zlib
from enum import Enum
from pathlib import PurePath
from typing import Any

from ..marks.digests import Digests

OURS = ("_pytest", "pytest", "pluggy", "pytest_c10d", "xdist", "__channelexec__")
_ATOMS = (str, bytes, int, float, complex, type(None), PurePath, Enum)
# Code, and what lives a life of its own. Only their identity counts.
_NO_DATA = (
    *(type, types.ModuleType, types.FunctionType, types.CodeType, types.FrameType),
    *(logging.Logger, threading.Thread, socket.socket),
    *(io.RawIOBase, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper),
)
_WITH_HIDDEN_DATA = ("Tensor", "Parameter", "StringIO", "BytesIO", "count", "Random")


class Imprint:
    """All that a value holds at one moment. Two are equal if nothing has changed between them."""

    def __init__(self, value: object) -> None:
        self._marks: list[object] = []
        self._seen: dict[int, object] = {}
        """The objects are kept, so that no other gets their ids."""
        due = [value]
        while due:
            due += self._mark(due.pop())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Imprint) and self._marks == other._marks

    def _mark(self, one: Any) -> list[object]:
        """Notes one object, and gives those that it holds."""
        kind = type(one)
        if issubclass(kind, _ATOMS):
            # NaN is equal only to itself, which a tuple's comparison tries first.
            self._marks.append((kind, one))
            return []
        is_data = not issubclass(kind, _NO_DATA) and kind.__module__.partition(".")[0] not in OURS
        if id(one) in self._seen or not is_data:
            self._marks.append(id(one))
            return []
        self._seen[id(one)] = one
        # Python makes an object's dict only when it is asked for, and then lists that instead.
        getattr(one, "__dict__", None)
        if kind.__name__ in _WITH_HIDDEN_DATA:
            self._marks.append(Digests().of(one))
        with contextlib.suppress(TypeError, ValueError):
            self._marks.append(zlib.crc32(memoryview(one).tobytes()))
        parts = [*gc.get_referents(one), *(dict.keys(one) if issubclass(kind, dict) else ())]
        self._marks.append((kind, len(parts)))
        return parts
