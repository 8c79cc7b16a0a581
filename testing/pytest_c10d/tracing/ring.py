"""Writes and reads a rank's trace, which is a memory-mapped file of fixed size.

Such a file is cheap to write, is bounded, and outlives the rank. It holds, in this order, the count
of bytes ever appended, the latest status, and a ring buffer of records. The status and each record
consist of a length, a checksum and marshalled data.

NCCL's rules need every record, so for those rules the records also go to a second file. There, a
record's offset is the count of bytes that were appended before it.
"""

import contextlib
import marshal
import mmap
import os
import struct
import threading
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, get_args

from ..protocol.trace import Batch, GroupState, Record, Site, Status, TracedCall

_COUNT = struct.Struct("Q")
_FRAME = struct.Struct("II")
_STATUS_AT = 8
_RING_AT = 128 * 1024
_RING_BYTES = 4 * 1024 * 1024
_BATCH_BYTES = 128 * 1024
FILE_BYTES = _RING_AT + _RING_BYTES
_KINDS = (*get_args(Record), GroupState, Site, Status)


def _pack(value: Any) -> Any:
    """Turns each record in a value into a list that starts with the number of the record's kind.

    marshal accepts no named tuple.
    """
    kind = type(value)
    if kind in _KINDS:
        return [_KINDS.index(kind), *(value if kind is TracedCall else map(_pack, value))]
    if kind is dict:
        return {key: _pack(part) for key, part in value.items()}
    if kind is tuple and value and type(value[0]) is Site:
        return tuple(map(_pack, value))
    return value


def _unpack(value: Any) -> Any:
    """Turns the lists that `_pack` has made back into records."""
    if type(value) is list:
        kind = _KINDS[value[0]]
        return kind._make(value[1:] if kind is TracedCall else map(_unpack, value[1:]))
    if type(value) is dict:
        return {key: _unpack(part) for key, part in value.items()}
    has_records = type(value) is tuple and value and type(value[0]) is list
    return tuple(map(_unpack, value)) if has_records else value


def _frame(value: Record | Status) -> bytes:
    """Returns the bytes of a record or a status, with their length and checksum in front."""
    data = marshal.dumps(_pack(value))
    return _FRAME.pack(len(data), zlib.crc32(data)) + data


def _unframe(buffer: bytes | mmap.mmap, at: int) -> tuple[Any, int] | None:
    """Returns the value at offset `at` and the offset of its end, or None if it is incomplete."""
    if at + _FRAME.size >= len(buffer):
        return None
    length, checksum = _FRAME.unpack_from(buffer, at)
    end = at + _FRAME.size + length
    data = buffer[at + _FRAME.size : end]
    return (_unpack(marshal.loads(data)), end) if length and zlib.crc32(data) == checksum else None


class Writer:
    """The writer of a trace file, which the rank itself uses."""

    def __init__(self, path: str) -> None:
        with open(path, "w+b") as file:
            file.truncate(FILE_BYTES)
            self._map = mmap.mmap(file.fileno(), FILE_BYTES)
        self._path = path
        self._all: BinaryIO | None = None
        self._lock = threading.Lock()
        self._written = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._detach)

    def _detach(self) -> None:
        """Sends a forked child's records to private memory, since its calls are not the rank's."""
        self._map = mmap.mmap(-1, FILE_BYTES)
        self._lock = threading.Lock()
        self.keep_all(False)

    def keep_all(self, keeps: bool) -> None:
        """Sets whether later records also go to the second file, where none is overwritten."""
        with self._lock:
            if self._all:
                self._all.close()
            self._all = open(f"{self._path}.all", "wb", buffering=0) if keeps else None  # noqa: SIM115
            if self._all:
                self._all.seek(self._written)

    def append(self, record: Record) -> None:
        data = _frame(record)
        with self._lock:
            if self._all and self._all.write(data) != len(data):
                raise OSError(f"there is no room for the trace in {self._path}.all")
            at = _RING_AT + self._written % _RING_BYTES
            end = at + len(data)
            if end <= FILE_BYTES:
                self._map[at:end] = data
            else:
                self._map[at:] = data[: FILE_BYTES - at]
                self._map[_RING_AT : end - _RING_BYTES] = data[FILE_BYTES - at :]
            self._written += len(data)
            _COUNT.pack_into(self._map, 0, self._written)

    def publish(self, status: Status) -> None:
        """Replaces the status. A status that is too large is replaced by an empty one."""
        data = _frame(status)
        if _STATUS_AT + len(data) > _RING_AT:
            data = _frame(Status(rank=status.rank))
        self._map[_STATUS_AT : _STATUS_AT + len(data)] = data


class Reader:
    """A reader of a trace file, in any process. Iterating gives the records not yet read."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._map: mmap.mmap | None = None
        self._read = 0

    def __iter__(self) -> Iterator[Record]:
        while (batch := self.read()).records:
            yield from batch.records
        if batch.lost:
            raise OSError(f"{self._path} has lost records that were not read in time")

    def read(self) -> Batch:
        """Returns the next batch of unread records, which is empty if there are none."""
        mapped = self._open()
        if not mapped:
            return Batch()
        written = _COUNT.unpack_from(mapped)[0]
        if written <= self._read:
            return Batch()
        at = _RING_AT + self._read % _RING_BYTES
        length = min(written - self._read, _RING_BYTES // 2)
        data = mapped[at : at + length]
        data += mapped[_RING_AT : _RING_AT + length - len(data)]
        if _COUNT.unpack_from(mapped)[0] - self._read > _RING_BYTES // 2:
            # The writer may have wrapped around and overwritten the bytes during the copy.
            data = b""
            with contextlib.suppress(FileNotFoundError), open(f"{self._path}.all", "rb") as file:
                file.seek(self._read)
                data = file.read(length)
        records = []
        at = 0
        while at < _BATCH_BYTES and (found := _unframe(data, at)):
            record, at = found
            records.append(record)
        self._read = self._read + at if records else written
        return Batch(tuple(records), lost=not records, has_more=self._read < written)

    def status(self) -> Status:
        """Returns the rank's latest status, or an empty status if none can be read just now."""
        mapped = self._open()
        found = _unframe(mapped, _STATUS_AT) if mapped else None
        return found[0] if found else Status()

    def close(self) -> None:
        if self._map:
            self._map.close()
        self._map = None

    def _open(self) -> mmap.mmap | None:
        # The rank may not have made the file yet, and may never do so.
        if self._map is None:
            with contextlib.suppress(OSError, ValueError), open(self._path, "rb") as file:
                self._map = mmap.mmap(file.fileno(), FILE_BYTES, access=mmap.ACCESS_READ)
        return self._map
