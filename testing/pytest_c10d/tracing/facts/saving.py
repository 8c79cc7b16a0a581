"""The facts of saving: the files that the program replaces, and what it gives a checkpoint."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch

from ..._compat import training_api
from ...protocol.facts import Overwrite, Saved
from .. import lines
from ..tracer import Tracer
from ..training import contents

_MOST_FILES = 1000
_MOST_CHECKPOINTS = 10
_NO_RESULT = re.compile(r"^/(dev|proc)/|__pycache__|\.lock$|torchinductor_|[/\\]nul$")
# These differ by rank in any correct program, and nobody misses the other ranks'.
_MAY_DIFFER = re.compile(
    r"(running_mean|running_var|num_batches_tracked|rank|pid|host(name)?|device|time\w*|seconds)$"
)


class Saving:
    """Writes a fact for each such file, and for each of the first checkpoints."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._files: set[str] = set()
        self._checkpoints = 0

    def note_file(self, kind: str, path: object, note_exchange: Callable[[str], None]) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        if _NO_RESULT.search(path := os.path.abspath(os.fsdecode(path))) or _is_the_runners():
            return
        note_exchange("write")
        if kind == "replace" and path not in self._files and len(self._files) < _MOST_FILES:
            self._files.add(path)
            self._tracer.writer.append(Overwrite(lines.locate(sys._getframe())[1], path))

    def note_save(self, state: Mapping[str, Any], path: str) -> None:
        self._checkpoints += 1
        if self._checkpoints > _MOST_CHECKPOINTS:
            return
        with training_api.unobserved():
            leaves = {key: one for key, one in _leaves(state) if not _MAY_DIFFER.search(key)}
            digests = {key: digest for key, one in leaves.items() if (digest := _digest(one))}
            exact = tuple(key for key in digests if _is_exact(leaves[key]))
        self._tracer.writer.append(Saved(lines.locate(sys._getframe())[1], path, digests, exact))


def _is_the_runners() -> bool:
    frame: Any = sys._getframe()
    while frame and lines.owner_of(frame.f_code.co_filename) not in ("user", "runner", "library"):
        frame = frame.f_back
    return frame is None or lines.owner_of(frame.f_code.co_filename) == "runner"


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from _leaves(part, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list) and any(isinstance(one, Mapping | torch.Tensor) for one in value):
        yield from _leaves(dict(enumerate(value)), key)
    else:
        yield key, value


def _digest(value: Any) -> str:
    """Gives none for a sharded tensor, nor for an object whose equality is its own affair."""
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
    if isinstance(value, list | tuple):
        return any(map(_is_exact, value))
    if isinstance(value, torch.Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, int) or (isinstance(value, numpy.ndarray) and value.dtype.kind in "iu")
