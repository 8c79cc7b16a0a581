"""The files in which a rank leaves its output, so that the output outlives the rank."""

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
    """A rank's files, named `<stem>.<stream>`.

    The rank appends to the files, and its supervisor takes the text that is new.
    """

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
        """Opens one of the files for appending, and returns the descriptor."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
        return os.open(self.path(suffix), flags, 0o666)

    def take(self, stream: str) -> str:
        """Takes and returns a stream's new text. A long text is cut to its head and its tail."""
        start = self._read.get(stream, 0)
        end = self._size(stream)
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
        """Takes and returns a stream's new whole lines, and with `unfinished` the rest too."""
        start = self._read.get(stream, 0)
        data = self._bytes(stream, start, self._size(stream))
        if not unfinished:
            data = data[: data.rfind(b"\n") + 1]
        self._read[stream] = start + len(data)
        return _decode(data)

    def peek(self, stream: str) -> str:
        """Returns the tail of a stream's new text, without taking it."""
        end = self._size(stream)
        return _decode(self._bytes(stream, max(self._read.get(stream, 0), end - _TAIL_BYTES), end))

    def skip(self) -> None:
        """Skips what the streams hold so far, so that no method returns that text."""
        self._skipped = {stream: self._size(stream) for stream in STREAMS}
        self._read = dict(self._skipped)

    def whole(self, stream: str) -> str:
        """Returns all of a stream's text since `skip`, whether it has been taken or not."""
        return _decode(self._bytes(stream, self._skipped.get(stream, 0), self._size(stream)))

    def output(self) -> str:
        """Returns the tails of the new text in stdout and stderr, without taking that text."""
        return (self.peek("stdout") + self.peek("stderr")).strip()

    def stack(self) -> str:
        """Returns the stack that the rank has dumped as a traceback, or else an empty string."""
        return stacks.tidy(self.whole("stack"))

    def discard(self) -> None:
        """Deletes the files. The streams stay if a report has referred the user to one of them."""
        self.trace.close()
        suffixes = ["stack", "trace", "trace.all", "job", "loaded", "notes", "failure"]
        if not self._named_in_a_report:
            suffixes += STREAMS
        for suffix in suffixes:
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
    """Returns the text with the rank's number before each line."""
    return "".join(f"[rank {rank}] {line}\n" for line in text.splitlines())


def _decode(data: bytes) -> str:
    return data.decode("utf-8", errors="replace")
