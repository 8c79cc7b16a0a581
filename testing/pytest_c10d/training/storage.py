"""Tensors on disk: one file for each distinct content, which all ranks of a recording share."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

import numpy
import torch

from .._compat import training_api
from .._compat.training_api import FlatPart
from ..errors import Misuse
from ..tracing.training import contents
from .records import Piece, Placement

MOST_BYTES = 6 * 2**30
_SPARE_BYTES = 2**28
_BYTES_BETWEEN_CHECKS = 2**23


class Writer:
    """The writer of one rank's tensors into the folder of a recording."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder = folder
        self._tally = folder / "sizes" / str(rank)
        """The file in which this rank tells its peers how many bytes it has written."""
        self._tally.parent.mkdir(exist_ok=True)
        self._written = self._told = 0

    def make_room(self, expected: int) -> None:
        """Raises `Misuse` if `expected` more bytes would not fit beside what all ranks wrote."""
        __tracebackhide__ = True
        if self._written - self._told + expected < _BYTES_BETWEEN_CHECKS:
            return
        # The tally is appended to, so that a peer which reads it never finds it empty.
        with self._tally.open("a") as file:
            file.write(f"{self._written - self._told}\n")
        self._told = self._written
        used = sum(
            int(n) for path in self._tally.parent.iterdir() for n in path.read_text().split()
        )
        limit = min(MOST_BYTES, used + shutil.disk_usage(self._folder).free - _SPARE_BYTES)
        if used + expected > limit:
            why = "its limit" if limit == MOST_BYTES else f"all the room in {self._folder}"
            raise Misuse(
                f"the recording would pass {max(limit, 0) / 2**30:.1f} GiB, which is {why}: it has "
                f"{used / 2**30:.1f} GiB, and the next step needs {expected / 2**20:,.0f} MiB. "
                "Shrink the model's width or depth, or take fewer steps. Three steps of a small "
                "model show the same bugs."
            )

    def put(self, tensor: Any, part: FlatPart | None = None) -> Piece:
        """Writes what this rank has of a tensor, or only `part` of it, and returns the record."""
        if part:
            stretch = self.put(tensor.reshape(-1)[part.offset : part.offset + part.length])
            return stretch._replace(whole_shape=part.shape, start=part.start)
        data = contents.bytes_of(tensor)
        path = os.path.join(self._folder, contents.digest(data))
        with contextlib.suppress(FileExistsError), open(path, "xb") as file:
            self._written += file.write(data)
        dtype = str(tensor.dtype).removeprefix("torch.")
        shape = tuple(tensor.shape)
        if not training_api.is_dtensor(tensor):
            return Piece(path, dtype, shape, shape)
        mesh = tensor.device_mesh
        placements = tuple(map(_placement, tensor.placements, mesh.shape))
        own_shape = tuple(training_api.local_part(tensor).shape)
        return Piece(path, dtype, own_shape, shape, placements, tuple(mesh.get_coordinate()))


def _placement(placement: Any, ranks: int) -> Placement:
    if placement.is_replicate():
        return Placement("replicate", ranks)
    if placement.is_partial():
        return Placement("partial", ranks, reduce_op=str(placement.reduce_op))
    return Placement("shard", ranks, placement.dim, int(getattr(placement, "split_factor", 1)))


def load(piece: Piece) -> torch.Tensor:
    """Reads a piece from its file, as a tensor on the CPU."""
    dtype = getattr(torch, piece.dtype)
    data = torch.from_numpy(numpy.fromfile(piece.file, numpy.uint8))
    values = data.view(dtype) if len(data) else torch.empty(0, dtype=dtype, device="cpu")
    return values.view(piece.shape)
