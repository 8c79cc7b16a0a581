import functools
from collections.abc import Sequence

import pytest
import torch
import torch.distributed as dist

from ... import World
from ...backends.capabilities import DTYPES, REDUCE_OPS
from .. import compat
from .kit.call import DEFINED_ON, OPERATIONS, REDUCTIONS, TRANSFERS, Call
from .kit.marks import each, needing, reusing_ranks
from .kit.party import Party

# Few backends compute with these, so that only their own cells try to.
_RARE = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2")


class SupportTests:
    """The support tables: each operation with each dtype, and with each reduce op."""

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(
        "operation", [pytest.param(name, marks=reusing_ranks(name)) for name in OPERATIONS]
    )
    def test_dtype(self, world: World, operation: str, dtype: str) -> None:
        """The operation is right over the dtype's whole range, or is declared and refused."""
        party, call = Party(world), Call(operation, dtype, (1031,), root=1)
        if operation in TRANSFERS and not party.supports(call):
            _confirm_transfer_unsupported(party, call)
        party.check_or_confirm_unsupported(call)
        party.check(call.but(shape=(3, 5), root=0, async_op=True, inputs="whole", outputs="whole"))
        if operation in REDUCTIONS and dtype in _RARE:
            party.working(call.but(reduce_op=op) for op in ("MIN", "MAX"))

    @pytest.mark.ranks(isolation="none")
    @pytest.mark.parametrize("reduce_op", REDUCE_OPS)
    @pytest.mark.parametrize("operation", REDUCTIONS)
    def test_reduce_op(self, world: World, operation: str, reduce_op: str) -> None:
        """The reduce op is right on each dtype it is defined for, or is declared and refused."""
        party = Party(world)
        call = _check_reduce_op(party, operation, reduce_op, DEFINED_ON[reduce_op])
        # Short and long tensors often take paths of their own.
        party.check(call.but(shape=(1,), root=0, async_op=not call.async_op))
        party.check(call.but(shape=(2**20 // getattr(torch, call.dtype).itemsize + 3,)))

    @pytest.mark.ranks(1, 3, isolation="none")
    @pytest.mark.parametrize(
        ("reduction", "op"),
        [
            pytest.param(reduction, op, marks=needing(reduction, op))
            for reduction in REDUCTIONS
            for op in REDUCE_OPS
        ],
    )
    def test_reduce_op_counts_every_rank(self, world: World, reduction: str, op: str) -> None:
        """Each rank's input enters the result once, whatever the number of ranks."""
        usual = ("float32", "float16", "int64", "bool")
        _check_reduce_op(Party(world), reduction, op, [n for n in usual if n in DEFINED_ON[op]])

    @each(REDUCTIONS, "PREMUL_SUM", "float32")
    def test_premul_sum_with_a_tensor_factor(self, world: World, operation: str) -> None:
        """The factor may be a tensor of one element. Each rank's input is scaled by its own."""
        party = Party(world)
        # Powers of two, so that the products are the very values of the plain sum.
        for seed, factors in enumerate([(2.0, 0.5), (-1.0, 2.0)]):
            exchange, factor = party.prepare(Call(operation, seed=seed)), factors[party.rank]
            op = compat.premul_sum(torch.tensor([factor], device=world.device))
            exchange.replace_arguments(op=op)
            exchange.scale_inputs(1 / factor)
            exchange.finish()
            exchange.check()


def _check_reduce_op(party: Party, operation: str, reduce_op: str, dtypes: Sequence[str]) -> Call:
    """Gives the call with the first dtype that the backend declares."""
    __tracebackhide__ = True
    base = Call(operation, shape=(263,), reduce_op=reduce_op, root=party.size - 1)
    calls = [base.but(dtype=name, async_op=bool(i % 2)) for i, name in enumerate(dtypes)]
    usual = next(filter(party.supports, calls), None)
    if usual is None:
        party.confirm_unsupported([operation, reduce_op], party.prepare(calls[0]).finish)
    party.check(usual)
    for call in calls:
        plain_sum = call.but(reduce_op="SUM")
        if call is usual or not party.supports(plain_sum):
            continue
        if not party.supports(call):
            party.must_refuse(f"{call}, declared unsupported,", party.prepare(call).finish)
        # Where the plain sum is refused too, the fault is the dtype's, which has its own test.
        elif (error := party.right_or_refused(call)) and party.working([plain_sum]):
            raise error
    return usual


def _confirm_transfer_unsupported(party: Party, call: Call) -> None:
    """Every rank makes the one call that is declared unsupported, so that none is left waiting."""
    __tracebackhide__ = True
    world, names = party.world, [call.operation, call.dtype]
    if world.backend.supports(*names):
        party.end_unsupported(f"send and recv of {call.dtype}")
    if call.operation != "batch_isend_irecv":
        tensor = torch.empty(4, dtype=getattr(torch, call.dtype), device=world.device)
        transfer = functools.partial(getattr(dist, call.operation), tensor, 1 - world.rank)
        party.confirm_unsupported(names, transfer)
