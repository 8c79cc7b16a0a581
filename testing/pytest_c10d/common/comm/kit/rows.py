"""The calls in which every two values of an operation's arguments occur together."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .... import Backend
from ....backends.capabilities import DTYPES, REDUCE_OPS
from .call import (
    COALESCED,
    OPERATIONS,
    REDUCTIONS,
    ROOTED,
    TAKING_A_BATCH,
    TRANSFERS,
    UNEVEN,
    Call,
    needs_of,
)
from .covering import cover
from .scope import Scope

CONTIGUOUS = ("aligned", "unaligned", "whole")
BANDS = {
    "small": (248, 132, 512, 116),
    "tiny": (1,),
    "pages": (4096, 12_300, 16_384, 6_004),
    "middle": (65_536, 200_012, 131_076, 262_144),
    "large": (2**20 + 76,),
}
"""The bytes that a rank passes, for each band of sizes. Rows take them in turn."""
_COSTLY = (("band", "large"), ("band", "middle"), ("batch", 1000))
_BATCHES = (1, 2, 33, 1000)
_BETWEEN = (5, 6, 7)
"""These sizes are one band. All get the plainest call, and they share the other rows out."""
_LARGEST = 8
_COMMONEST = ("all_reduce", "all_gather_single", "reduce_scatter_single", "broadcast")
_MOST_ROWS = 4
_WITH_A_PIECE_FOR_EACH = ("all_gather", "all_to_all", "reduce_scatter", "gather", "scatter")


def calls_for(scope: Scope, operation: str, size: int, **twist: object) -> list[Call]:
    """For a group of this size. A `twist` fixes `layout`, `uneven` or `coalescing`.

    Without one, calls are contiguous and even, and only a batch is coalesced. Two ranks are the
    cheapest that communicate, so they get the pairs which involve neither the size nor a root.
    """
    if size == 1 and operation in TRANSFERS:
        return []
    factors = _factors(scope, operation, size, twist)
    paired: Sequence[str] = ()
    if size == 2:
        paired = ("batch",) if "coalescing" in twist else () if twist else list(factors)
    else:
        factors["root"] = factors["root"][-1:]
        if twist:
            kept = ("batch",) if "coalescing" in twist else ()
            factors = {name: some if name in kept else some[:1] for name, some in factors.items()}
    rows = cover(factors, paired, functools.partial(_clashes, scope, operation, size), _COSTLY)
    if size in _BETWEEN:
        turn = size + OPERATIONS.index(operation)
        rows = [row for at, row in enumerate(rows) if not at or (at + turn) % len(_BETWEEN) == 0]
    if operation in ROOTED and size > 2 and not twist:
        rows += [row | {"root": root} for row in rows[:1] for root in range(size - 1)]
    if _is_taken_apart(scope.backend, operation):
        spared = int(size == 2 and "layout" not in twist)
        long = [row for row in rows if row["batch"] == _BATCHES[-1]][spared:]
        rows = [row | {"batch": 3} if row in long else row for row in rows]
    turns = list(enumerate(rows))
    if size == _LARGEST and operation in _COMMONEST and rows and not twist:
        # Backends change algorithm on a full node, so the commonest calls are all made there.
        turns += [(turn, rows[0] | {"band": "middle"}) for turn in range(len(BANDS["middle"]))]
        dtypes = factors["dtype"] if operation == "all_reduce" else ()
        turns += [(0, rows[0] | {"dtype": dtype}) for dtype in dtypes]
    calls = (_call(operation, size, turn, **row) for turn, row in turns)
    return [call for call in calls if scope.allows(call, size)]


def _is_taken_apart(backend: Backend, operation: str) -> bool:
    """Such a batch is a call for each entry. One long batch will do, and all would take minutes."""
    if operation == "batch_isend_irecv":
        return not backend.supports("device_coalescing")
    is_gloos_loop = operation == "reduce_scatter_single" and backend.torch_backends == ("gloo",)
    return is_gloos_loop or operation in ROOTED


def _factors(
    scope: Scope, operation: str, size: int, twist: dict[str, object]
) -> dict[str, Sequence[Any]]:
    def working(name: str) -> bool:
        return scope.backend.supports(*needs_of(operation), name)

    forms = ["list"] if operation in TAKING_A_BATCH else [""]
    is_crossed = "layout" in twist
    if is_crossed:
        forms += [form for form, some in COALESCED.items() if operation in some and working(form)]
    is_batched = any(forms) or "coalescing" in twist
    may_be_uneven = is_crossed and operation in UNEVEN and working("uneven")
    return {
        "dtype": _dtypes(scope, operation, size),
        "reduce_op": REDUCE_OPS if operation in REDUCTIONS else REDUCE_OPS[:1],
        "band": list(BANDS),
        "batch": _BATCHES if is_batched else _BATCHES[:1],
        "coalescing": forms,
        "layout": CONTIGUOUS,
        "uneven": (False, True) if may_be_uneven else (False,),
        "root": range(size if operation in ROOTED else 1),
        "async_op": (False, True),
    } | {name: [value] for name, value in twist.items()}


@functools.cache
def _dtypes(scope: Scope, operation: str, size: int) -> list[str]:
    dtypes = (name for name in DTYPES if scope.allows(Call(operation, name), size))
    return sorted(dtypes, key=lambda name: name != "float32")


def _clashes(scope: Scope, operation: str, size: int, two: dict[str, Any]) -> bool:
    if two.keys() == {"batch", "coalescing"}:
        return two["batch"] > 1 and not two["coalescing"]
    return two.keys() == {"dtype", "reduce_op"} and not scope.allows(Call(operation, **two), size)


def _call(
    operation: str,
    size: int,
    turn: int,
    band: str,
    batch: int,
    layout: Any,
    uneven: bool,
    **rest: Any,
) -> Call:
    call = Call(operation, inputs=layout, outputs=layout, seed=turn, **rest)
    if call.coalescing:
        each_time = 2 * (size - 1) if operation == "batch_isend_irecv" else 2
        call = call.but(
            repeats=math.ceil(batch / each_time) if call.coalescing == "list" else batch
        )
    pieces = max(call.repeats, 1) * (size if operation.startswith(_WITH_A_PIECE_FOR_EACH) else 1)
    sizes = BANDS[band]
    # Small pieces stay whole, since the length of each is what picks a backend's protocol.
    nbytes = sizes[turn % len(sizes)] / (pieces if ("band", band) in _COSTLY or batch > 2 else 1)
    length = math.ceil(nbytes / getattr(torch, call.dtype).itemsize)
    shape: tuple[int, ...] = (length,)
    if layout not in CONTIGUOUS:
        shape = (_MOST_ROWS, 3, 2, math.ceil(length / 24))
    elif uneven:
        shape = (_MOST_ROWS, math.ceil(length / 2))
    return call.but(shape=shape, rows=uneven_rows(operation, size, turn) if uneven else ())


def uneven_rows(operation: str, size: int, turn: int) -> tuple[tuple[int, ...], ...]:
    """Up to four rows in each piece, and sometimes none."""
    by_source, by_target = UNEVEN[operation]
    return tuple(
        tuple((1 + turn + by_source * s + by_target * t) % (_MOST_ROWS + 1) for t in range(size))
        for s in range(size)
    )
