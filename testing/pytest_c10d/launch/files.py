"""The files in which a rank leaves its output, so that it outlives the rank."""

import contextlib
import functools
import os
from dataclasses import dataclass, field
from pathlib import Path

from ..tracing.ring import Reader
from . import stacks

STREAMS = ("stdout", "stderr", "log")
_HEAD_BYTES = 8_000
_TAIL_BYTES = 16_000


@dataclass
class RankFiles:
    """Files named `<stem>.<stream>`. The rank appends; its supervisor reads what is new."""

    stem: Path
    _read: dict[str, int] = field(default_factory=dict)
    _skipped: dict[str, int] = field(default_factory=dict)
    _named_in_a_report: bool = False

    def path(self, suffix: str) -> str:
        return f"{self.stem}.{suffix}"

    @functools.cached_property
    def trace(self) -> Reader:
        return Reader(self.path("trace"))

    def open(self, suffix: str) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
        return os.open(self.path(suffix), flags, 0o666)

    def take(self, stream: str) -> str:
        """The text that has not been taken yet, cut to its head and its tail."""
        start, end = self._read.get(stream, 0), self._size(stream)
        if end <= start:
            return ""
        self._read[stream] = end
        if end - start <= _HEAD_BYTES + _TAIL_BYTES:
            return _decode(self._bytes(stream, start, end))
        self._named_in_a_report = True
        head = _decode(self._bytes(stream, start, start + _HEAD_BYTES))
        tail = _decode(self._bytes(stream, end - _TAIL_BYTES, end))
        cut = end - start - _HEAD_BYTES - _TAIL_BYTES
        return f"{head}\n... {cut:,} bytes cut; the whole is in {self.path(stream)}\n{tail}"

    def take_lines(self, stream: str, *, unfinished: bool) -> str:
        """The whole lines that have not been taken yet, and with `unfinished` the rest too."""
        start = self._read.get(stream, 0)
        data = self._bytes(stream, start, self._size(stream))
        if not unfinished:
            data = data[: data.rfind(b"\n") + 1]
        self._read[stream] = start + len(data)
        return _decode(data)

    def peek(self, stream: str) -> str:
        """The tail of the text that has not been taken yet, without taking it."""
        end = self._size(stream)
        return _decode(self._bytes(stream, max(self._read.get(stream, 0), end - _TAIL_BYTES), end))

    def skip(self) -> None:
        self._skipped = {stream: self._size(stream) for stream in STREAMS}
        self._read = dict(self._skipped)

    def whole(self, stream: str) -> str:
        """All that it has written as a rank, whether taken or not."""
        return _decode(self._bytes(stream, self._skipped.get(stream, 0), self._size(stream)))

    def output(self) -> str:
        """Gives the tail of stdout and stderr, without taking it."""
        return (self.peek("stdout") + self.peek("stderr")).strip()

    def stack(self) -> str:
        return stacks.tidy(self.whole("stack"))

    def discard(self) -> None:
        self.trace.close()
        streams = () if self._named_in_a_report else STREAMS
        for suffix in (
            "stack",
            "trace",
            "trace.all",
            "job",
            "loaded",
            "notes",
            "failure",
            *streams,
        ):
            with contextlib.suppress(OSError):
                os.unlink(self.path(suffix))

    def _size(self, stream: str) -> int:
        try:
            return os.stat(self.path(stream)).st_size
        except FileNotFoundError:
            return 0

    def _bytes(self, stream: str, start: int, end: int) -> bytes:
        if end <= start:
            return b""
        with open(self.path(stream), "rb") as file:
            file.seek(start)
            return file.read(end - start)


def label(rank: int, text: str) -> str:
    return "".join(f"[rank {rank}] {line}\n" for line in text.splitlines())


def _decode(data: bytes) -> str:
    return data.decode("utf-8", errors="replace")
