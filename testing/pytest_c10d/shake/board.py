"""A mapped file in which each rank posts what it is doing, for a held rank to see at once.

The trace's statuses are sampled 20 times a second, which is too seldom for a hold at each call.
"""

import marshal
import math
import mmap
import struct
import zlib
from pathlib import Path
from typing import Any, Literal, NamedTuple

_SLOT_BYTES = 256
_HEAD = struct.Struct("II")


class Post(NamedTuple):
    """What a rank's main thread is doing."""

    pid: int
    phase: int
    state: Literal["running", "waiting", "maybe waiting", "finished"] = "running"
    """It may be waiting after a call from C++, since Python does not see the wait for that."""
    needs: tuple[Any, ...] = ()
    """Of that call: the group's digest, the operation and ends of a transfer, and its number."""
    since: float = 0.0
    urgent_at: float = math.inf
    """From then on a hold might run out the wait's timeout."""


class Board:
    """Of one launch."""

    def __init__(self, folder: Path, size: int) -> None:
        with (folder / "board").open("r+b") as file:
            self._map = mmap.mmap(file.fileno(), size * _SLOT_BYTES)

    @staticmethod
    def create(folder: Path, size: int) -> None:
        (folder / "board").write_bytes(bytes(size * _SLOT_BYTES))

    def post(self, rank: int, post: Post) -> None:
        data = marshal.dumps(tuple(post))
        data = _HEAD.pack(len(data), zlib.crc32(data)) + data
        self._map[rank * _SLOT_BYTES : rank * _SLOT_BYTES + len(data)] = data

    def read(self, rank: int) -> Post | None:
        """None if the rank has posted nothing yet, or is just doing so."""
        slot = self._map[rank * _SLOT_BYTES : (rank + 1) * _SLOT_BYTES]
        length, checksum = _HEAD.unpack_from(slot)
        data = slot[_HEAD.size : _HEAD.size + length]
        return Post(*marshal.loads(data)) if length and zlib.crc32(data) == checksum else None
