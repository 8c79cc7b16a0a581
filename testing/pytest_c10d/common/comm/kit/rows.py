"""Chooses calls in which every two values of an operation's arguments occur together.

`covering.py` finds the combinations, which are named rows, and this module turns them into calls.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .... import Backend
from ....backends.capabilities import DTYPES, REDUCE_OPS
from ...guarded import Layout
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
"""How many bytes a rank passes, for each band of sizes. The rows take a band's sizes in turn."""
_COSTLY = (("band", "large"), ("band", "middle"), ("batch", 1000))
_BATCHES = (1, 2, 33, 1000)
_BETWEEN = (5, 6, 7)
"""Group sizes that count as one. Each gets the plainest call, and a share of the other rows."""
_LARGEST = 8
_COMMONEST = ("all_reduce", "all_gather_single", "reduce_scatter_single", "broadcast")
_MOST_ROWS = 4
_WITH_A_PIECE_FOR_EACH = ("all_gather", "all_to_all", "reduce_scatter", "gather", "scatter")


def calls_for(scope: Scope, operation: str, size: int, **twist: object) -> list[Call]:
    """Returns the calls that cover the operation's arguments in a group of `size` ranks.

    A `twist` fixes the value of `layout`, `uneven` or `coalescing`. Without a twist, calls are
    contiguous and even, and only an operation that takes a batch is coalesced.

    Two ranks are the cheapest group that communicates, so they get the pairs that involve neither
    the group's size nor a root.
    """
    if size == 1 and operation in TRANSFERS:
        return []
    factors = _factors(scope, operation, size, twist)
    paired: Sequence[str] = ()
    if size == 2:
        if "coalescing" in twist:
            paired = ("batch",)
        elif not twist:
            paired = list(factors)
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
        if operation == "all_reduce":
            turns += [(0, rows[0] | {"dtype": dtype}) for dtype in factors["dtype"]]
    calls = (_call(operation, size, turn, **row) for turn, row in turns)
    return [call for call in calls if scope.allows(call, size)]


def _is_taken_apart(backend: Backend, operation: str) -> bool:
    """Tells whether the backend runs a batch of this operation as one call for each entry.

    One long batch is then enough, and running all the long batches would take minutes.
    """
    if operation == "batch_isend_irecv":
        return not backend.supports("device_coalescing")
    is_gloos_loop = operation == "reduce_scatter_single" and backend.torch_backends == ("gloo",)
    return is_gloos_loop or operation in ROOTED


def _factors(
    scope: Scope, operation: str, size: int, twist: dict[str, object]
) -> dict[str, Sequence[Any]]:
    """Returns the values to try for each argument of the operation."""

    def working(name: str) -> bool:
        return scope.backend.supports(*needs_of(operation), name)

    forms = ["list"] if operation in TAKING_A_BATCH else [""]
    has_a_layout = "layout" in twist
    if has_a_layout:
        forms += [form for form, some in COALESCED.items() if operation in some and working(form)]
    is_batched = any(forms) or "coalescing" in twist
    may_be_uneven = has_a_layout and operation in UNEVEN and working("uneven")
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
    """Returns the dtypes that the scope allows for the operation, with float32 first."""
    dtypes = (name for name in DTYPES if scope.allows(Call(operation, name), size))
    return sorted(dtypes, key=lambda name: name != "float32")


def _clashes(scope: Scope, operation: str, size: int, two: dict[str, Any]) -> bool:
    """Tells whether no call may have both of the two choices."""
    if two.keys() == {"batch", "coalescing"}:
        return two["batch"] > 1 and not two["coalescing"]
    return two.keys() == {"dtype", "reduce_op"} and not scope.allows(Call(operation, **two), size)


def _call(
    operation: str,
    size: int,
    turn: int,
    band: str,
    batch: int,
    layout: Layout,
    uneven: bool,
    **rest: Any,
) -> Call:
    """Turns a row into a call. `turn` is the call's seed, and picks a size within the band."""
    call = Call(operation, inputs=layout, outputs=layout, seed=turn, **rest)
    if call.coalescing:
        each_time = 2 * (size - 1) if operation == "batch_isend_irecv" else 2
        call = call.but(
            repeats=math.ceil(batch / each_time) if call.coalescing == "list" else batch
        )
    pieces = max(call.repeats, 1)
    if operation.startswith(_WITH_A_PIECE_FOR_EACH):
        pieces *= size
    sizes = BANDS[band]
    # Small pieces stay whole, since the length of each is what picks a backend's protocol.
    is_divided = ("band", band) in _COSTLY or batch > 2
    nbytes = sizes[turn % len(sizes)] / (pieces if is_divided else 1)
    length = math.ceil(nbytes / getattr(torch, call.dtype).itemsize)
    shape: tuple[int, ...] = (length,)
    if layout not in CONTIGUOUS:
        shape = (_MOST_ROWS, 3, 2, math.ceil(length / 24))
    elif uneven:
        shape = (_MOST_ROWS, math.ceil(length / 2))
    return call.but(shape=shape, rows=uneven_rows(operation, size, turn) if uneven else ())


def uneven_rows(operation: str, size: int, turn: int) -> tuple[tuple[int, ...], ...]:
    """Returns a value for `Call.rows` that gives each piece from zero to four rows."""
    by_source, by_target = UNEVEN[operation]
    return tuple(
        tuple((1 + turn + by_source * s + by_target * t) % (_MOST_ROWS + 1) for t in range(size))
        for s in range(size)
    )
