"""Tests that compare what a backend does with what its description declares."""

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

# Few backends compute with these dtypes, so only their own cases of `test_dtype` try to.
_RARE = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2")


class SupportTests:
    """Tests that fill the support tables: each operation with each dtype and each reduce op."""

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(
        "operation", [pytest.param(name, marks=reusing_ranks(name)) for name in OPERATIONS]
    )
    def test_dtype(self, world: World, operation: str, dtype: str) -> None:
        """The operation is right over the dtype's whole range, or is declared and refused."""
        party = Party(world)
        call = Call(operation, dtype, (1031,), root=1)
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
        """PREMUL_SUM takes a one-element tensor, and scales each input by its own rank's factor."""
        party = Party(world)
        # The factors are powers of two, so the products are exactly the values of the plain sum.
        for seed, factors in enumerate([(2.0, 0.5), (-1.0, 2.0)]):
            exchange = party.prepare(Call(operation, seed=seed))
            factor = factors[party.rank]
            op = compat.premul_sum(torch.tensor([factor], device=world.device))
            exchange.replace_arguments(op=op)
            exchange.scale_inputs(1 / factor)
            exchange.finish()
            exchange.check()


def _check_reduce_op(party: Party, operation: str, reduce_op: str, dtypes: Sequence[str]) -> Call:
    """Checks a reduce op on each dtype, and returns the call with the first declared dtype."""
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
            continue
        error = party.right_or_refused(call)
        # Where the plain sum is refused too, the fault is the dtype's, which has its own test.
        if error and party.working([plain_sum]):
            raise error
    return usual


def _confirm_transfer_unsupported(party: Party, call: Call) -> None:
    """Ends the test of a send or recv as unsupported, without leaving a rank waiting.

    If the call's own operation is declared unsupported with the dtype, every rank makes that one
    call, which must raise. For such a batch this returns, and leaves the check to the caller.
    """
    __tracebackhide__ = True
    world = party.world
    names = [call.operation, call.dtype]
    if world.backend.supports(*names):
        party.end_unsupported(f"send and recv of {call.dtype}")
    if call.operation != "batch_isend_irecv":
        tensor = torch.empty(4, dtype=getattr(torch, call.dtype), device=world.device)
        transfer = functools.partial(getattr(dist, call.operation), tensor, 1 - world.rank)
        party.confirm_unsupported(names, transfer)
