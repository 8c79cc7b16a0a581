"""One call of one operation, as data that every rank shares."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch

from ...guarded import Layout
from ...seeded import Wanted, reduced, reducible, seeded

REDUCTIONS = (
    *("all_reduce", "all_reduce_coalesced", "reduce"),
    *("reduce_scatter", "reduce_scatter_single"),
)
COLLECTIVES = (
    *REDUCTIONS,
    *("broadcast", "all_gather", "all_gather_single", "all_gather_coalesced"),
    *("gather", "scatter", "all_to_all", "all_to_all_single"),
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
    **dict.fromkeys(("all_to_all", "all_to_all_single"), (1, 2)),
}
"""Those whose pieces may differ in length, with whether they may by source and by target."""
_FLOATS = ("float32", "float16", "bfloat16", "float64")
_COMPLEX = ("complex64", "complex128")
_INTEGERS = ("int32", "int8", "uint8", "int16", "int64", "bool")
DEFINED_ON = {
    "SUM": _FLOATS + _COMPLEX + _INTEGERS,
    "AVG": _FLOATS + _COMPLEX,
    "PREMUL_SUM": _FLOATS,
    **dict.fromkeys(("PRODUCT", "MIN", "MAX"), _FLOATS + _INTEGERS),
    **dict.fromkeys(("BAND", "BOR", "BXOR"), _INTEGERS),
}
"""The dtypes that each reduce op is tried on."""

# Longer tensors repeat with this period. It is prime, so a misplaced chunk still shows.
_PERIOD, _PERIOD_OF_MANY_PIECES = 2053, 263


@dataclass(frozen=True)
class Call:
    """For "send" the root sends to every other rank, and for "recv" it receives from each."""

    operation: str
    dtype: str = "float32"
    shape: tuple[int, ...] = (37,)
    """Of one rank's tensor, or of one piece where a rank has a piece for each peer."""
    reduce_op: str = "SUM"
    root: int = 0
    """A rank of the group."""
    by_group_rank: bool = False
    """Whether roots and peers are named by `group_src` and the like, or by global rank."""
    async_op: bool = False
    inputs: Layout = "aligned"
    outputs: Layout = "aligned"
    rows: tuple[tuple[int, ...], ...] = ()
    """For pieces of different lengths: rank i's piece for rank j has `rows[i][j]` rows."""
    stacked: bool = False
    """Whether a `_single` form gets the pieces along a new dimension."""
    zeros_on: int | None = None
    """A rank of the group whose inputs are all zero."""
    repeats: int = 0
    """How many times the call is made. Dimension 0 of each tensor then has one entry for each."""
    seed: int = 0
    coalescing: str = ""
    """How the repeats are issued as one: in the operation's own "list", or as in `COALESCED`."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The capabilities that it uses together."""
        names = [*needs_of(self.operation), self.dtype]
        names += [self.reduce_op] if self.operation in REDUCTIONS else []
        names += [self.coalescing] if self.coalescing in COALESCED else []
        return (*names, "uneven") if self.rows else tuple(names)

    def but(self, **changes: object) -> "Call":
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
    return (
        (*dict.fromkeys([operation, "send", "recv"]),) if operation in TRANSFERS else (operation,)
    )


class Table:
    """Every rank's inputs to a call, `pieces` for each, and the results that follow from them."""

    def __init__(self, call: Call, members: tuple[int, ...], pieces: int, tolerance: float) -> None:
        self._call, self._tolerance = call, tolerance
        self._shape = (call.repeats, *call.shape) if call.repeats else call.shape
        dtype = getattr(torch, call.dtype)
        # Not the layouts, which may differ by rank.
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
        return self._shaped(self._values[rank, index], rank, index)

    def reduced(self, index: int = 0) -> Wanted:
        values, error = reduced(self._values[:, index], self._call.reduce_op, self._tolerance)
        return Wanted(
            self._shaped(values, 0, index), None if error is None else self._shaped(error, 0, index)
        )

    def joined(self, pieces: list[torch.Tensor]) -> torch.Tensor:
        """The pieces as the one tensor of a `_single` form."""
        join = torch.stack if self._call.stacked or not self._call.shape else torch.cat
        return join(pieces, dim=1 if self._call.repeats else 0)

    def _shaped(self, flat: torch.Tensor, rank: int, index: int) -> torch.Tensor:
        count = math.prod(self._shape)
        if count > len(flat):
            flat = flat.expand(count // len(flat) + 1, -1).reshape(-1)[:count]
        whole = flat.view(self._shape)
        return whole[: self._call.rows[rank][index]] if self._call.rows else whole
