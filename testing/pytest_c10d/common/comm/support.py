"""The support tables: each operation with each dtype, and with each reduce op."""

import functools

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import World
from pytest_c10d.capabilities.comm import DTYPES, REDUCE_OPS

from .kit.call import OPERATIONS, REDUCTIONS, TRANSFERS, Call
from .kit.marks import needing, reusing_ranks
from .kit.party import Party

_FLOATS = tuple(name for name in DTYPES if "float" in name)
_COMPLEX = tuple(name for name in DTYPES if "complex" in name)
_INTEGERS = tuple(name for name in DTYPES if name not in _FLOATS + _COMPLEX)
_DEFINED_ON = {
    "SUM": _FLOATS + _COMPLEX + _INTEGERS,
    "AVG": _FLOATS + _COMPLEX,
    "PREMUL_SUM": _FLOATS,
    **dict.fromkeys(("PRODUCT", "MIN", "MAX"), _FLOATS + _INTEGERS),
    **dict.fromkeys(("BAND", "BOR", "BXOR"), _INTEGERS),
}


class SupportTests:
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

    @pytest.mark.ranks(isolation="none")
    @pytest.mark.parametrize("reduce_op", REDUCE_OPS)
    @pytest.mark.parametrize("operation", REDUCTIONS)
    def test_reduce_op(self, world: World, operation: str, reduce_op: str) -> None:
        """The reduce op is right on each dtype it is defined for, or is declared and refused."""
        _check_reduce_op(Party(world), operation, reduce_op, _DEFINED_ON[reduce_op])

    @pytest.mark.ranks(1, 3, 4, isolation="none")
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
        _check_reduce_op(Party(world), reduction, op, [n for n in usual if n in _DEFINED_ON[op]])


def _check_reduce_op(
    party: Party, operation: str, reduce_op: str, dtypes: tuple[str, ...] | list[str]
) -> None:
    __tracebackhide__ = True
    base = Call(operation, shape=(263,), reduce_op=reduce_op, root=party.size - 1)
    calls = [base.but(dtype=name, async_op=bool(i % 2)) for i, name in enumerate(dtypes)]
    if not any(map(party.supports, calls)):
        usual = next((call for call in calls if call.dtype in ("float32", "int32")), calls[0])
        party.confirm_unsupported([operation, reduce_op], party.prepare(usual).finish)
    errors, worked = [], False
    for call in calls:
        if party.supports(call):
            error = party.right_or_refused(call)
            # Where the plain sum is refused too, the fault is the dtype's, which has its own test.
            if error and party.working([call.but(reduce_op="SUM")]):
                raise error
            errors += [error] if error else []
            worked |= error is None
        elif party.supports(call.but(reduce_op="SUM")):
            party.must_refuse(f"{call}, declared unsupported,", party.prepare(call).finish)
    if not worked:
        raise errors[0]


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
