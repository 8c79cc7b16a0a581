"""A memory-mapped file in which each rank posts what it is doing, for a held rank to see at once.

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
    """A rank's statement of what its main thread is doing."""

    pid: int
    phase: int
    state: Literal["running", "waiting", "maybe waiting", "finished"] = "running"
    """The state is "maybe waiting" after a call from C++, whose wait Python does not see."""
    needs: tuple[Any, ...] = ()
    """The call that the rank needs a peer to make, or nothing if that is not known.

    The tuple has the group's digest, then for a transfer its operation and its two ends, and last
    the call's number.
    """
    since: float = 0.0
    urgent_at: float = math.inf
    """The time after which holding a peer any longer might make this wait time out."""


class Board:
    """The board of one launch, which has a slot for each rank's latest post."""

    def __init__(self, folder: Path, size: int) -> None:
        with (folder / "board").open("r+b") as file:
            self._map = mmap.mmap(file.fileno(), size * _SLOT_BYTES)

    @staticmethod
    def create(folder: Path, size: int) -> None:
        """Creates the board's file, with an empty slot for each of `size` ranks."""
        (folder / "board").write_bytes(bytes(size * _SLOT_BYTES))

    def post(self, rank: int, post: Post) -> None:
        data = marshal.dumps(tuple(post))
        data = _HEAD.pack(len(data), zlib.crc32(data)) + data
        self._map[rank * _SLOT_BYTES : rank * _SLOT_BYTES + len(data)] = data

    def read(self, rank: int) -> Post | None:
        """Returns a rank's latest post, or None if the rank has none yet or is just writing one."""
        slot = self._map[rank * _SLOT_BYTES : (rank + 1) * _SLOT_BYTES]
        length, checksum = _HEAD.unpack_from(slot)
        data = slot[_HEAD.size : _HEAD.size + length]
        return Post(*marshal.loads(data)) if length and zlib.crc32(data) == checksum else None
