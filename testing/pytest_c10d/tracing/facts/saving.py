"""Records the files that the program overwrites, and the state that it gives a checkpoint."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy
import torch

from ..._compat import training_api
from ...protocol.facts import Overwrite, Saved
from .. import lines
from ..tracer import Tracer
from ..training import contents

if TYPE_CHECKING:
    from types import FrameType

_MOST_FILES = 1000
_MOST_CHECKPOINTS = 10
_NO_RESULT = re.compile(r"^/(dev|proc)/|__pycache__|\.lock$|torchinductor_|[/\\]nul$")
# Values with these keys differ by rank in a correct program, and only one rank's need be saved.
_MAY_DIFFER = re.compile(
    r"(running_mean|running_var|num_batches_tracked|rank|pid|host(name)?|device|time\w*|seconds)$"
)


class Saving:
    """The recorder of each file that the program overwrites, and of its first checkpoints."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._files: set[str] = set()
        self._checkpoints = 0

    def note_file(self, kind: str, path: object, note_exchange: Callable[[str], None]) -> None:
        """Notes a write to a file that may hold a result, and records the file if replaced."""
        if not isinstance(path, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(path))
        if _NO_RESULT.search(path) or _is_the_runners():
            return
        note_exchange("write")
        if kind == "replace" and path not in self._files and len(self._files) < _MOST_FILES:
            self._files.add(path)
            self._tracer.writer.append(Overwrite(lines.locate(sys._getframe())[1], path))

    def note_save(self, state: Mapping[str, Any], path: str) -> None:
        """Records a digest of each value that the program gives a distributed checkpoint."""
        self._checkpoints += 1
        if self._checkpoints > _MOST_CHECKPOINTS:
            return
        with training_api.unobserved():
            leaves = {key: one for key, one in _leaves(state) if not _MAY_DIFFER.search(key)}
            digests = {key: digest for key, one in leaves.items() if (digest := _digest(one))}
            exact = tuple(key for key in digests if _is_exact(leaves[key]))
        self._tracer.writer.append(Saved(lines.locate(sys._getframe())[1], path, digests, exact))


def _is_the_runners() -> bool:
    """Tells whether the present write comes from the runner, and not from the user or a library."""
    frame: FrameType | None = sys._getframe()
    while frame and lines.owner_of(frame.f_code.co_filename) not in ("user", "runner", "library"):
        frame = frame.f_back
    return frame is None or lines.owner_of(frame.f_code.co_filename) == "runner"


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each innermost value of a nested state dict, with its dotted key."""
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from _leaves(part, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list) and any(isinstance(one, Mapping | torch.Tensor) for one in value):
        yield from _leaves(dict(enumerate(value)), key)
    else:
        yield key, value


def _digest(value: Any) -> str:
    """Returns a digest of a value's contents.

    The digest is empty for a sharded tensor, and for an object that defines its own equality.
    """
    if isinstance(value, list | tuple):
        return contents.digest(" ".join(map(_digest, value)).encode()) if value else ""
    if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta:
        return contents.digest(contents.bytes_of(value))
    if isinstance(value, numpy.ndarray | io.BytesIO):
        return contents.digest(
            value.getvalue() if isinstance(value, io.BytesIO) else value.tobytes()
        )
    is_plain = isinstance(value, int | float | str | bytes)
    return contents.digest(repr(value).encode(errors="replace")) if is_plain else ""


def _is_exact(value: Any) -> bool:
    """Tells whether a value holds integers, as a count, a position or a generator's state does."""
    if isinstance(value, list | tuple):
        return any(map(_is_exact, value))
    if isinstance(value, torch.Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, int) or (isinstance(value, numpy.ndarray) and value.dtype.kind in "iu")
