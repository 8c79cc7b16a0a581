"""The covering array has every pair, and so have the calls that are made from it."""

import itertools
import random

import pytest
from c10d_reference import REFERENCE

from pytest_c10d.backends.capabilities import DTYPES, REDUCE_OPS
from pytest_c10d.common.comm.kit import rows
from pytest_c10d.common.comm.kit.call import Call
from pytest_c10d.common.comm.kit.covering import cover
from pytest_c10d.common.comm.kit.scope import Scope


def pairs_in(some_rows):
    return {frozenset(two) for row in some_rows for two in itertools.combinations(row.items(), 2)}


@pytest.mark.parametrize("seed", range(20))
def test_every_pair_that_some_row_could_have_occurs(seed):
    chance = random.Random(seed)
    factors = {name: range(chance.randint(1, 5)) for name in "abcd"}
    every = [dict(zip(factors, row, strict=True)) for row in itertools.product(*factors.values())]
    banned = {pair for pair in sorted(pairs_in(every), key=sorted) if chance.random() < 0.15}
    valid = [row for row in every if not pairs_in([row]) & banned]
    made = cover(factors, factors, lambda two: frozenset(two.items()) in banned)
    assert all(row in valid for row in made)
    assert pairs_in(made) == pairs_in(valid)


@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_each_dtype_and_reduce_op_meets_each_world_size(size):
    calls = rows.calls_for(Scope(REFERENCE), "reduce", size)
    assert {call.dtype for call in calls} == set(DTYPES)
    assert {call.reduce_op for call in calls} == set(REDUCE_OPS)
    assert {call.root for call in calls} == set(range(size))


def test_each_dtype_meets_each_reduce_op_that_is_defined_on_it():
    scope = Scope(REFERENCE)
    every = itertools.product(DTYPES, REDUCE_OPS)
    wanted = {(a, b) for a, b in every if scope.allows(Call("all_reduce", a, reduce_op=b), 2)}
    calls = rows.calls_for(scope, "all_reduce", 2)
    assert {(call.dtype, call.reduce_op) for call in calls} == wanted
