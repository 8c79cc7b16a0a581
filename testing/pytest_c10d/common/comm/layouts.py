"""Tests of how a call's tensors are shaped, and how they lie in memory."""

from collections.abc import Callable

import pytest
import torch
import torch.distributed as dist

from ... import World
from .. import compat
from .kit.call import COLLECTIVES, OPERATIONS, ROOTED, TRANSFERS, Call
from .kit.marks import each
from .kit.party import Party

_SINGLE = ("all_gather_single", "reduce_scatter_single")
# In these collectives every rank has separate inputs and outputs, so a backend that refuses the
# layout of either refuses it on all ranks.
_TWO_SIDED = tuple(
    name for name in COLLECTIVES if name not in ROOTED and not name.startswith("all_reduce")
)

# Such a function tells how many rows a source rank has for a target rank.
_Rows = Callable[[int, int], int]
_BY_SOURCE: list[_Rows] = [lambda s, _: (5, 9, 2)[s], lambda s, _: (0, 4, 1)[s]]
_BY_TARGET: list[_Rows] = [lambda _, t: (2, 9, 5)[t], lambda _, t: (4, 0, 8)[t]]
_BY_BOTH: list[_Rows] = [
    lambda s, t: 1 + 3 * s + t,
    lambda s, t: (0, 1, 9, 4)[(s + 2 * t) % 4],
    lambda s, t: 0 if s == t else 2 + s,
    lambda s, t: 3 if 0 in (s, t) else 1 + s + 2 * t,
    *_BY_SOURCE,
    *_BY_TARGET,
]
_UNEVEN = {
    "all_gather": _BY_SOURCE,
    "reduce_scatter": _BY_TARGET,
    "all_to_all": _BY_BOTH,
    "all_to_all_single": _BY_BOTH,
}


class LayoutTests:
    """Tests of tensors with unusual shapes, offsets and strides."""

    @pytest.mark.ranks(3)
    @each(OPERATIONS)
    def test_contiguous(self, world: World, operation: str) -> None:
        """A tensor may have any number of dimensions, and fill its storage or lie at an offset."""
        party = Party(world)
        shapes = [(5,), (3, 3), (1, 7), (6, 1), (2, 3, 5), (2, 1, 3, 1, 2), (67, 129)]
        for turn, shape in enumerate(shapes):
            call = party.call(operation, shape=shape, root=turn % party.size)
            party.check(call.but(inputs="unaligned", outputs="whole"))
            party.check(call.but(inputs="whole", outputs="unaligned", async_op=True))

    @each(name for name in OPERATIONS if name not in _SINGLE)
    def test_zero_dim(self, world: World, operation: str) -> None:
        """A tensor with no dimensions works like a tensor with a single element."""
        party = Party(world)
        for root in party.roots(operation):
            party.check(party.call(operation, shape=(), root=root))

    @each(_SINGLE)
    def test_zero_dim_piece(self, world: World, operation: str) -> None:
        """A `_single` form whose piece has no dimensions gives the right answer or an error."""
        party = Party(world)
        party.check(party.call(operation))
        party.right_or_refused(party.call(operation, shape=()))

    @each(_SINGLE)
    def test_stacked(self, world: World, operation: str) -> None:
        """The pieces may be stacked along a new first dimension, as torch documents."""
        party = Party(world)
        for shape in [(5,), (3, 4)]:
            party.check(party.call(operation, shape=shape, stacked=True))

    @pytest.mark.ranks(3)
    @each(["all_gather_single"])
    def test_in_place(self, world: World, operation: str) -> None:
        """The input may be this rank's part of the output, which is how fully_shard gathers."""
        party = Party(world)
        exchange = party.prepare(party.call(operation))
        output, mine = exchange.tensors()
        compat.function(operation)(output, output.chunk(party.size)[party.rank].copy_(mine))
        exchange.check()

    @each(OPERATIONS, fresh=TRANSFERS)
    def test_strided(self, world: World, operation: str) -> None:
        """A view with gaps gives the right answer or an error, and its gaps are not written."""
        party = Party(world)
        party.check(party.call(operation))
        sides = [("gaps", "aligned"), ("aligned", "gaps")] if operation in _TWO_SIDED else []
        _check_or_refuse(
            party,
            [
                party.call(operation, shape=shape, root=1, inputs=inputs, outputs=outputs)
                for inputs, outputs in [("gaps", "gaps"), *sides]
                for shape in [(7,), (5, 3)]
            ],
        )

    @each(OPERATIONS, fresh=TRANSFERS)
    def test_transposed(self, world: World, operation: str) -> None:
        """Tensors that are all column-major give the right answer or an error."""
        party = Party(world)
        party.check(party.call(operation))
        call = party.call(operation, shape=(4, 6), root=1)
        _check_or_refuse(party, [call.but(inputs="transposed", outputs="transposed")])

    @each(["all_reduce", "broadcast"])
    def test_memory_order_differs_by_rank(self, world: World, operation: str) -> None:
        """A backend that takes column-major tensors pairs them rightly with row-major tensors."""
        party = Party(world)
        row_major = party.call(operation, shape=(4, 6))
        party.check(row_major)
        if party.right_or_refused(row_major.but(inputs="transposed", outputs="transposed")):
            return
        layout = "transposed" if party.rank else "aligned"
        party.right_or_refused(row_major.but(inputs=layout, outputs=layout))

    @each(["all_gather"], "complex64", "float32")
    def test_complex_as_real(self, world: World, operation: str) -> None:
        """A complex tensor and its real view can stand for each other."""
        exchange = Party(world).prepare(Call(operation, "complex64"))
        *outputs, mine = exchange.tensors()
        if world.rank:
            dist.all_gather(outputs, torch.view_as_real(mine))
        else:
            dist.all_gather([torch.view_as_real(output) for output in outputs], mine)
        exchange.check()

    @each(["broadcast"])
    def test_channels_last(self, world: World, operation: str) -> None:
        """A channels-last tensor, such as a convolution's weight, keeps its values and order."""
        party = Party(world)
        for root in range(party.size):
            call = party.call(operation, shape=(2, 3, 4, 5), root=root)
            party.check(call)
            if party.right_or_refused(call.but(inputs="channels_last", outputs="channels_last")):
                party.end_unsupported("broadcast of channels-last tensors")

    @pytest.mark.ranks(3)
    @each(_UNEVEN)
    def test_uneven(self, world: World, operation: str) -> None:
        """Pieces may differ in length and be empty, or the backend declares and refuses that."""
        party = Party(world)
        ranks = range(world.size)
        other_width = party.dtypes(operation, ["int64"])[-1]
        for turn, rows_for in enumerate(_UNEVEN[operation]):
            rows = tuple(tuple(rows_for(source, target) for target in ranks) for source in ranks)
            call = party.call(operation, shape=(9,), rows=rows, async_op=bool(turn % 2))
            party.check_or_confirm_unsupported(call)
            party.check(call.but(shape=(9, 5), dtype=other_width))


def _check_or_refuse(party: Party, calls: list[Call]) -> None:
    """Checks that each call either gives the right result or is refused."""
    __tracebackhide__ = True
    if calls[0].operation not in ("send", "recv"):
        # A refusal may leave half a batch posted, so a batch gets one try.
        party.each_right_or_refused(calls[:1] if calls[0].operation in TRANSFERS else calls)
        return
    for call in calls:
        party.transfer_or_refuse(call)
