"""The calls of a recording, as records and as a table that does not change from run to run."""

import collections
import math
from collections.abc import Iterable

import torch

from ..diagnosis import tables
from ..protocol.text import alike, in_ranges
from ..protocol.trace import TracedCall
from .records import RecordedCall

# For these operations, the trace has the size of one rank's piece, and not of the whole tensor.
_BY_PIECE = ("all_gather_", "gather", "scatter")


def record_of(call: TracedCall, rank: int, step: int | None) -> RecordedCall:
    """Turns a call of a rank's trace into the record that `Recording.calls` has."""
    members = call.group[0] if call.group else None
    if members is None:
        group = "unknown"
    elif members:
        group = f"[{in_ranges(members)}]"
    else:
        group = "default"
    elements = sum(call.size) if isinstance(call.size, tuple) else call.size
    if elements is None:
        elements = sum(call.exchange[1]) if call.exchange else math.prod(call.shape or (0,))
    if call.op.startswith(_BY_PIECE):
        elements *= call.group_size or 1
    size = elements * getattr(torch, call.dtype).itemsize if call.dtype else 0
    return RecordedCall(
        step, rank, call.dimension or group, call.op, call.dtype, size, *call.line[:2]
    )


def table(calls: Iterable[RecordedCall]) -> str:
    """Returns a table of calls and bytes, in which ranks with the same figures share a row."""
    sizes: dict[tuple[str, ...], dict[int, list[int]]] = collections.defaultdict(dict)
    for call in calls:
        kind = (call.group, call.operation, call.dtype or "-")
        sizes[kind].setdefault(call.rank, []).append(call.bytes)
    rows = [
        (*kind, in_ranges(ranks), str(count), str(total))
        for kind, by_rank in sorted(sizes.items())
        for (count, total), ranks in alike(
            (rank, (len(some), sum(some))) for rank, some in sorted(by_rank.items())
        ).items()
    ]
    return tables.aligned([("group", "operation", "dtype", "ranks", "calls", "bytes"), *rows])
