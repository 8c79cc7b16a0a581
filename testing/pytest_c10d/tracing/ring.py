"""A rank's trace: a mapped file of fixed size, so it is cheap, bounded, and outlives the rank.

Layout: the count of bytes ever appended; the latest status; a ring of records. The status and
each record are a length, a checksum and marshalled data.
"""

import marshal
import mmap
import os
import struct
import threading
import zlib
from typing import Any

from ..protocol.trace import Call, GroupKey, GroupState, News, Refusal, Status, Tally

_COUNT = struct.Struct("Q")
_FRAME = struct.Struct("II")
_STATUS_AT = 8
_RING_AT = 128 * 1024
_RING_BYTES = 4 * 1024 * 1024
FILE_BYTES = _RING_AT + _RING_BYTES


def _frame(value: Any) -> bytes:
    data = marshal.dumps(value)
    return _FRAME.pack(len(data), zlib.crc32(data)) + data


def _unframe(buffer: Any, at: int) -> tuple[Any, int] | None:
    """A value and where it ends, or None if it is only partly written."""
    length, checksum = _FRAME.unpack_from(buffer, at)
    end = at + _FRAME.size + length
    data = buffer[at + _FRAME.size : end]
    return (marshal.loads(data), end) if length and zlib.crc32(data) == checksum else None


def _record(values: tuple[Any, ...]) -> Call | Refusal | Tally:
    if len(values) > 1:
        return Call._make(values)
    return Tally(_groups(values[0])) if isinstance(values[0], dict) else Refusal(values[0])


def _groups(plain: dict[GroupKey, Any]) -> dict[GroupKey, GroupState]:
    return {key: GroupState._make(state) for key, state in plain.items()}


class Writer:
    """The rank's end of the file."""

    def __init__(self, path: str) -> None:
        with open(path, "w+b") as file:
            file.truncate(FILE_BYTES)
            self._map = mmap.mmap(file.fileno(), FILE_BYTES)
        self._lock = threading.Lock()
        self._written = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._detach)

    def _detach(self) -> None:
        """A forked child's calls are not the rank's."""
        self._map, self._lock = mmap.mmap(-1, FILE_BYTES), threading.Lock()

    def append(self, record: tuple[Any, ...]) -> None:
        data = _frame(record)
        with self._lock:
            at = _RING_AT + self._written % _RING_BYTES
            end = at + len(data)
            if end <= FILE_BYTES:
                self._map[at:end] = data
            else:
                self._map[at:] = data[: FILE_BYTES - at]
                self._map[_RING_AT : end - _RING_BYTES] = data[FILE_BYTES - at :]
            self._written += len(data)
            _COUNT.pack_into(self._map, 0, self._written)

    def tally(self, groups: dict[GroupKey, GroupState]) -> None:
        self.append(({key: tuple(state) for key, state in groups.items()},))

    def publish(self, status: Status) -> None:
        plain = status._asdict()
        plain["groups"] = {key: tuple(state) for key, state in (status.groups or {}).items()}
        plain["call"] = status.call and tuple(status.call)
        data = _frame(tuple(plain.values()))
        if _STATUS_AT + len(data) > _RING_AT:
            data = _frame(tuple(Status()))
        self._map[_STATUS_AT : _STATUS_AT + len(data)] = data


class Reader:
    """The controller's end of the file."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._map: mmap.mmap | None = None
        self._read = 0

    def news(self) -> News:
        if not (mapped := self._open()):
            return News()
        written = _COUNT.unpack_from(mapped)[0]
        if written <= self._read:
            return News()
        at = _RING_AT + self._read % _RING_BYTES
        data = mapped[at : at + written - self._read]
        data += mapped[_RING_AT : _RING_AT + written - self._read - len(data)]
        if _COUNT.unpack_from(mapped)[0] - self._read > _RING_BYTES // 2:
            # The writer may have come round while we copied.
            self._read = written
            return News(lost=True)
        news, at = News(), 0
        while at + _FRAME.size <= len(data) and (found := _unframe(data, at)):
            values, at = found
            news.records.append(_record(values))
        self._read += at
        return news

    def status(self) -> Status:
        mapped = self._open()
        if not (found := mapped and _unframe(mapped, _STATUS_AT)):
            return Status()
        status = Status._make(found[0])
        groups = _groups(status.groups or {})
        return status._replace(groups=groups, call=status.call and Call._make(status.call))

    def close(self) -> None:
        if self._map:
            self._map.close()
        self._map = None

    def _open(self) -> mmap.mmap | None:
        if self._map is None:
            try:
                with open(self._path, "rb") as file:
                    self._map = mmap.mmap(file.fileno(), FILE_BYTES, access=mmap.ACCESS_READ)
            except (OSError, ValueError):
                # The rank has not made it yet, or never will.
                return None
        return self._map
