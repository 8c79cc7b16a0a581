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
# These are code, or objects that change by themselves, so only their identity is compared.
_NO_DATA = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.CodeType,
    types.FrameType,
    logging.Logger,
    threading.Thread,
    socket.socket,
    io.RawIOBase,
    io.BufferedReader,
    io.BufferedWriter,
    io.BufferedRandom,
    io.TextIOWrapper,
)
_WITH_HIDDEN_DATA = ("Tensor", "Parameter", "StringIO", "BytesIO", "count", "Random")


class Imprint:
    """A record of all that a value holds at one moment.

    Two imprints of a value are equal if nothing in it has changed between them.
    """

    def __init__(self, value: object) -> None:
        self._marks: list[object] = []
        self._seen: dict[int, object] = {}
        """The objects that have been visited, by id.

        Keeping them keeps their ids from being reused.
        """
        due = [value]
        while due:
            due += self._mark(due.pop())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Imprint) and self._marks == other._marks

    def _mark(self, one: Any) -> list[object]:
        """Records one object, and returns the objects that it holds."""
        kind = type(one)
        if issubclass(kind, _ATOMS):
            # Tuples compare their items by identity first, so an unchanged NaN counts as equal.
            self._marks.append((kind, one))
            return []
        is_data = not issubclass(kind, _NO_DATA) and kind.__module__.partition(".")[0] not in OURS
        if id(one) in self._seen or not is_data:
            self._marks.append(id(one))
            return []
        self._seen[id(one)] = one
        # Python makes an object's dict only when it is asked for. From then on, gc lists the dict
        # in place of the attributes, which would look like a change.
        getattr(one, "__dict__", None)
        if kind.__name__ in _WITH_HIDDEN_DATA:
            self._marks.append(Digests().of(one))
        with contextlib.suppress(TypeError, ValueError):
            self._marks.append(zlib.crc32(memoryview(one).tobytes()))
        parts = [*gc.get_referents(one), *(dict.keys(one) if issubclass(kind, dict) else ())]
        self._marks.append((kind, len(parts)))
        return parts
