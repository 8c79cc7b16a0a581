"""Tests of reductions on infinities, NaNs and sparse tensors, and with meaningless reduce ops."""

import math

import pytest
import torch
import torch.distributed as dist

from ... import World
from ..compare import assert_values
from ..seeded import reduced, reducible
from .kit.call import REDUCTIONS, Call
from .kit.marks import each, needing
from .kit.party import Party

_three_ranks = pytest.mark.ranks(3, isolation="none")


class SpecialValueTests:
    """Tests of reductions of values and tensors that are out of the ordinary."""

    @_three_ranks
    @pytest.mark.parametrize(
        "op", [pytest.param(op, marks=needing("all_reduce", op)) for op in ("SUM", "MIN", "MAX")]
    )
    @needing("all_reduce", "float32")
    def test_all_reduce_non_finite(self, world: World, op: str) -> None:
        """One rank's infinity reaches the result, and so does its NaN in a sum.

        Loss scaling relies on that.
        """
        inputs = reducible(torch.float32, op, (world.size, 40), "non-finite")
        for rank in range(world.size):
            inputs[rank, rank] = math.inf
            inputs[rank, 10 + rank] = -math.inf
            inputs[rank, 20 + rank] = math.nan if op == "SUM" else 0.0
        inputs[:, 30] = math.inf
        inputs[:, 31] = -math.inf
        wanted, error = reduced(inputs, op, world.backend.tolerance("float32"))
        got = _all_reduce(world, inputs, op)
        assert_values(got, wanted, f"all_reduce({op})", atol=0.0 if error is None else error)

    @_three_ranks
    @needing("all_reduce", "float32", "min_max_keep_nan")
    def test_all_reduce_min_max_of_nan(self, world: World) -> None:
        """In MIN and MAX a NaN disturbs no other element. The backend may keep or drop the NaN."""
        kept = True
        for op in ("MIN", "MAX"):
            if not world.backend.supports("all_reduce", op):
                continue
            inputs = reducible(torch.float32, op, (world.size, 40), "nan")
            inputs.fill_diagonal_(math.nan)
            got = _all_reduce(world, inputs, op)
            wanted = reduced(inputs, op).values
            assert_values(got[world.size :], wanted[world.size :], f"all_reduce({op})")
            kept &= bool(got[: world.size].isnan().all())
        _report(world, "min_max_keep_nan", kept)

    @_three_ranks
    @needing("all_reduce", "float16", "AVG", "float16_avg_range")
    def test_all_reduce_avg_of_large_float16(self, world: World) -> None:
        """Where the sum overflows, the mean is right or, by the backend's choice, infinite."""
        inputs = torch.linspace(30000, 60000, world.size * 9).view(world.size, 9).half()
        got = _all_reduce(world, inputs, "AVG")
        wanted, error = reduced(inputs, "AVG", world.backend.tolerance("float16"))
        assert error is not None
        assert_values(got, wanted.where(got != math.inf, math.inf), "all_reduce(AVG)", atol=error)
        _report(world, "float16_avg_range", bool(got.isfinite().all()))

    @_three_ranks
    @needing("reduce", "reduce_keeps_inputs")
    def test_reduce_off_the_root(self, world: World) -> None:
        """The root of a `reduce` gets the result. The backend may change the others' tensors."""
        party = Party(world)
        exchange = party.prepare(party.call("reduce", shape=(1031,), root=1))
        [tensor] = exchange.tensors()
        before = tensor.clone()
        exchange.finish()
        kept = exchange.is_root or torch.equal(tensor, before)
        exchange.check()
        _report(world, "reduce_keeps_inputs", kept)

    @pytest.mark.ranks(diagnose=False)
    @each(name for name in REDUCTIONS if name != "reduce")
    def test_meaningless_reduce_op(self, world: World, operation: str) -> None:
        """Bitwise ops on floats and ordering of complex numbers are refused, not guessed at."""
        party = Party(world)
        party.check(party.call(operation))
        cases = [("float32", "BAND"), ("float32", "BOR"), ("float32", "BXOR")]
        if operation == "all_reduce":
            # torch itself refuses these ops in the functions that take complex tensors apart.
            cases += [("complex64", "MAX"), ("complex64", "PRODUCT")]
        for dtype, op in cases:
            exchange = party.prepare(Call(operation, dtype))
            exchange.replace_arguments(op=getattr(dist.ReduceOp, op))
            party.must_refuse(f"{operation} of {dtype} with {op}", exchange.finish)

    @pytest.mark.ranks(3)
    @needing("all_reduce", "float32")
    def test_all_reduce_sparse(self, world: World) -> None:
        """COO tensors with any number of entries add up, or are declared and refused."""
        party = Party(world)
        if not world.backend.supports("all_reduce", "sparse"):
            # The device itself may lack sparse tensors, so the move to it is part of the action.
            mine = _sparse(world.rank, 1, 0, torch.float32)
            names = ["all_reduce", "sparse"]
            party.confirm_unsupported(names, lambda: dist.all_reduce(mine.to(world.device)))
        for sparse_dims in (1, 2, 3):
            for dense_dims in (0, 1, 2, 3):
                inputs = [_sparse(r, sparse_dims, dense_dims, torch.float32) for r in party.members]
                tensor = inputs[world.rank].to(world.device, copy=True)
                dist.all_reduce(tensor)
                _check_sparse_sum(tensor, inputs)

    @needing("all_reduce", "sparse", "complex64")
    def test_all_reduce_sparse_complex(self, world: World) -> None:
        """Sparse complex tensors give the sum or an error."""
        party = Party(world)
        inputs = [_sparse(rank + 1, 1, 1, torch.complex64) for rank in party.members]
        tensor = inputs[world.rank].to(world.device, copy=True)
        if not party.refusal(lambda: dist.all_reduce(tensor)):
            _check_sparse_sum(tensor, inputs)


def _all_reduce(world: World, inputs: torch.Tensor, op: str) -> torch.Tensor:
    tensor = inputs[world.rank].to(world.device, copy=True)
    dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
    return tensor.cpu()


def _report(world: World, capability: str, seen: bool) -> None:
    """Ends the test as unsupported unless every rank has seen the capability.

    torch promises nothing here, so a backend without the capability is reported and not failed.
    """
    __tracebackhide__ = True
    party = Party(world)
    if not all(party.share("seen" if seen else "").values()):
        party.end_unsupported(capability)


def _sparse(rank: int, sparse_dims: int, dense_dims: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns a rank's sparse input.

    Rank 0 has no entries. The entries of the other ranks overlap and repeat, and are whole numbers
    so that they add up exactly.
    """
    generator = torch.Generator().manual_seed(rank)
    entries = 5 * rank
    indices = torch.randint(3, (sparse_dims, entries), generator=generator)
    values = torch.randint(-99, 99, (entries, *[2] * dense_dims), generator=generator).to(dtype)
    shape = [3] * sparse_dims + [2] * dense_dims
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(indices, values * (1 + 2j if dtype.is_complex else 1), shape)


def _check_sparse_sum(got: torch.Tensor, inputs: list[torch.Tensor]) -> None:
    __tracebackhide__ = True
    what = f"all_reduce of {got.sparse_dim()} sparse and {got.dense_dim()} dense dimensions"
    assert_values(got, torch.stack([one.to_dense() for one in inputs]).sum(0), what, rtol=1e-6)
