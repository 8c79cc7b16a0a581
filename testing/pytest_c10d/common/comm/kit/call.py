"""Describes a call of an operation, and the inputs to it, as data that every rank shares."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch

from ...guarded import Layout
from ...seeded import Wanted, reduced, reducible, seeded

REDUCTIONS = (
    "all_reduce",
    "all_reduce_coalesced",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
)
COLLECTIVES = (
    *REDUCTIONS,
    "broadcast",
    "all_gather",
    "all_gather_single",
    "all_gather_coalesced",
    "gather",
    "scatter",
    "all_to_all",
    "all_to_all_single",
)
# Asynchronous coalesced calls return a future and not a Work.
RETURNING_WORK = tuple(name for name in COLLECTIVES if not name.endswith("_coalesced"))
TRANSFERS = ("send", "recv", "batch_isend_irecv")
OPERATIONS = (*COLLECTIVES, *TRANSFERS)
FROM_ROOT = ("broadcast", "scatter", "send")
ROOTED = (*FROM_ROOT, "reduce", "gather", "recv")
TAKING_A_BATCH = ("all_reduce_coalesced", "all_gather_coalesced", "batch_isend_irecv")
_GATHERED_BY_TORCH = ("all_reduce", "all_gather_single", "reduce_scatter_single")
COALESCED = {
    "coalescing": _GATHERED_BY_TORCH,
    "device_coalescing": (*_GATHERED_BY_TORCH, "broadcast", "reduce"),
}
"""The operations for each form of torch's coalescing manager, by the form's capability."""
UNEVEN = {
    "all_gather": (1, 0),
    "reduce_scatter": (0, 1),
    "all_to_all": (1, 2),
    "all_to_all_single": (1, 2),
}
"""The operations whose pieces may differ in length.

The two numbers say how strongly a piece's length depends on its source and on its target. With 0,
the length may not depend on that rank.
"""
_FLOATS = ("float32", "float16", "bfloat16", "float64")
_COMPLEX = ("complex64", "complex128")
_INTEGERS = ("int32", "int8", "uint8", "int16", "int64", "bool")
DEFINED_ON = {
    "SUM": _FLOATS + _COMPLEX + _INTEGERS,
    "AVG": _FLOATS + _COMPLEX,
    "PREMUL_SUM": _FLOATS,
    "PRODUCT": _FLOATS + _INTEGERS,
    "MIN": _FLOATS + _INTEGERS,
    "MAX": _FLOATS + _INTEGERS,
    "BAND": _INTEGERS,
    "BOR": _INTEGERS,
    "BXOR": _INTEGERS,
}
"""The dtypes that each reduce op is tried on."""

# The values of a long tensor repeat with a period that is prime, so a misplaced chunk still shows.
_PERIOD = 2053
_PERIOD_OF_MANY_PIECES = 263


@dataclass(frozen=True)
class Call:
    """An operation with its arguments, from which every rank can work out its own part.

    In a "send" the root sends to every other rank. In a "recv" the root receives from every other
    rank.
    """

    operation: str
    dtype: str = "float32"
    shape: tuple[int, ...] = (37,)
    """The shape of one rank's tensor, or of one piece where a rank has a piece for each peer."""
    reduce_op: str = "SUM"
    root: int = 0
    """The root, as a rank of the group."""
    by_group_rank: bool = False
    """Whether roots and peers are named by `group_src` and the like, or by global rank."""
    async_op: bool = False
    inputs: Layout = "aligned"
    outputs: Layout = "aligned"
    rows: tuple[tuple[int, ...], ...] = ()
    """The lengths of uneven pieces: rank i's piece for rank j has `rows[i][j]` rows."""
    stacked: bool = False
    """Whether a `_single` form gets the pieces along a new dimension."""
    zeros_on: int | None = None
    """A rank of the group whose inputs are all zero."""
    repeats: int = 0
    """How many times the call is made, or 0 for a plain call.

    Each tensor of a repeated call gets a new dimension 0, with one entry for each repeat.
    """
    seed: int = 0
    coalescing: str = ""
    """How the repeats are issued as one call, if they are.

    "list" passes them in the operation's own list, and a key of `COALESCED` uses torch's manager.
    """

    @property
    def needs(self) -> tuple[str, ...]:
        """Returns the capabilities that the call uses together."""
        names = [*needs_of(self.operation), self.dtype]
        if self.operation in REDUCTIONS:
            names.append(self.reduce_op)
        if self.coalescing in COALESCED:
            names.append(self.coalescing)
        if self.rows:
            names.append("uneven")
        return tuple(names)

    def but(self, **changes: object) -> "Call":
        """Returns a copy of the call with other values for the given fields."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        always = {
            "reduce_op": self.operation in REDUCTIONS,
            "root": self.operation in ROOTED,
        }
        shown = [
            f"{field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)[1:]
            if always.get(field.name, getattr(self, field.name) != field.default)
        ]
        return f"{self.operation}({', '.join(shown)})"


def needs_of(operation: str) -> tuple[str, ...]:
    """Returns the capabilities that an operation needs. A transfer needs both "send" and "recv"."""
    if operation in TRANSFERS:
        return tuple(dict.fromkeys([operation, "send", "recv"]))
    return (operation,)


class Table:
    """Every rank's inputs to a call, and the results that follow from those inputs.

    Each rank has `pieces` inputs, such as one for each peer.
    """

    def __init__(self, call: Call, members: tuple[int, ...], pieces: int, tolerance: float) -> None:
        self._call = call
        self._tolerance = tolerance
        self._shape = (call.repeats, *call.shape) if call.repeats else call.shape
        dtype = getattr(torch, call.dtype)
        # The seed leaves out the layouts, since they may differ by rank.
        seed = f"{call.but(inputs='aligned', outputs='aligned')} {members}"
        period = _PERIOD if len(members) * pieces <= 16 else _PERIOD_OF_MANY_PIECES
        shape = (len(members), pieces, min(math.prod(self._shape), period))
        if call.operation in REDUCTIONS:
            self._values = reducible(dtype, call.reduce_op, shape, seed)
        else:
            self._values = seeded(dtype, shape, seed)
        if call.zeros_on is not None:
            self._values[call.zeros_on].zero_()

    def piece(self, rank: int, index: int = 0) -> torch.Tensor:
        """Returns the input number `index` of a rank of the group."""
        return self._shaped(self._values[rank, index], rank, index)

    def reduced(self, index: int = 0) -> Wanted:
        """Returns the reduction of all ranks' inputs number `index`, with its allowed error."""
        values, error = reduced(self._values[:, index], self._call.reduce_op, self._tolerance)
        return Wanted(
            self._shaped(values, 0, index), None if error is None else self._shaped(error, 0, index)
        )

    def joined(self, pieces: list[torch.Tensor]) -> torch.Tensor:
        """Joins the pieces into the one tensor that a `_single` form takes."""
        join = torch.stack if self._call.stacked or not self._call.shape else torch.cat
        return join(pieces, dim=1 if self._call.repeats else 0)

    def _shaped(self, flat: torch.Tensor, rank: int, index: int) -> torch.Tensor:
        """Repeats the values to fill the call's shape, and cuts an uneven piece to its length."""
        count = math.prod(self._shape)
        if count > len(flat):
            flat = flat.expand(count // len(flat) + 1, -1).reshape(-1)[:count]
        whole = flat.view(self._shape)
        return whole[: self._call.rows[rank][index]] if self._call.rows else whole
