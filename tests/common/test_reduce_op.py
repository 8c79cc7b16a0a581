"""Reduce ops as values."""

import copy
import pickle

import pytest
import torch
from torch.distributed import ReduceOp

from pytest_c10d.common.compat import premul_sum

NAMES = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
each_way_to_copy = pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda op: pickle.loads(pickle.dumps(op))],
    ids=["copy", "deepcopy", "pickle"],
)


def test_ops_are_instances_of_reduce_op():
    for op in (*(getattr(ReduceOp, name) for name in NAMES), premul_sum(2.0)):
        assert isinstance(op, ReduceOp)
    assert not isinstance("SUM", ReduceOp)


@pytest.mark.parametrize("name", NAMES)
def test_op_equals_only_itself(name):
    kind = getattr(ReduceOp, name)
    for op in (kind, ReduceOp(kind)):
        assert [other for other in NAMES if op == getattr(ReduceOp, other)] == [name]
        assert op not in (None, name, premul_sum(2.0))
    assert ReduceOp(kind) == ReduceOp(kind)


@each_way_to_copy
def test_copy_equals_the_original(duplicate):
    for kind in (getattr(ReduceOp, name) for name in NAMES):
        assert duplicate(kind) == kind
        assert duplicate(ReduceOp(kind)) == kind


@each_way_to_copy
@pytest.mark.parametrize("as_tensor", [False, True], ids=["number", "tensor"])
def test_copy_of_a_premultiplied_sum_keeps_its_factor(duplicate, as_tensor):
    copied = duplicate(premul_sum(torch.tensor([0.375]) if as_tensor else 0.375))
    assert copied == ReduceOp.PREMUL_SUM
    # The one place where every release shows the factor.
    _, factor = copied.__getstate__()
    assert (isinstance(factor, torch.Tensor), float(factor)) == (as_tensor, 0.375)
