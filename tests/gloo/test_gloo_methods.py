"""What gloo's own methods take and refuse, below the functions of torch.distributed."""

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import GLOO, requires_gloo
from pytest_c10d.common.compare import assert_values
from pytest_c10d.common.seeded import reducible

pytestmark = [
    requires_gloo,
    pytest.mark.ranks(2, backend=GLOO, isolation="none", diagnose=False),
    pytest.mark.filterwarnings("ignore:.*_coalesced` will be deprecated"),
]


@pytest.fixture
def gloo(world):
    return dist.group.WORLD._get_backend(world.device)


@pytest.fixture
def everyone(world):
    """Two tensors for each rank, small enough to add up."""
    return reducible(torch.int64, "SUM", (world.size * 2, 37), "several").view(world.size, 2, 37)


def options(kind, **values):
    made = kind()
    for name, value in values.items():
        setattr(made, name, value)
    return made


def ones(length=2, dtype=torch.float32):
    return torch.ones(length, dtype=dtype)


def sparse(length=2):
    return ones(length).to_sparse()


def test_broadcast_of_several_tensors(world, gloo, everyone):
    for root in range(world.size):
        for index in range(2):
            tensors = list(everyone[world.rank].clone())
            chosen = options(dist.BroadcastOptions, rootRank=root, rootTensor=index)
            gloo.broadcast(tensors, chosen).wait()
            assert_values(torch.stack(tensors), everyone[root, index].expand(2, -1), "broadcast")


def test_all_reduce_of_several_tensors(world, gloo, everyone):
    tensors = list(everyone[world.rank].clone())
    gloo.allreduce(tensors).wait()
    assert_values(torch.stack(tensors), everyone.sum((0, 1)).expand(2, -1), "all_reduce")


def test_all_gather_of_several_tensors(world, gloo, everyone):
    outputs = torch.zeros(2, world.size * 2, 37, dtype=torch.int64)
    gloo.allgather([list(slots) for slots in outputs], list(everyone[world.rank])).wait()
    assert_values(outputs, everyone.flatten(0, 1).expand(2, -1, -1), "all_gather")


def broadcast(gloo, tensors, **values):
    return gloo.broadcast(tensors, options(dist.BroadcastOptions, **values))


def reduce(gloo, tensors, **values):
    return gloo.reduce(tensors, options(dist.ReduceOptions, **values))


def gather(gloo, outputs, inputs):
    return gloo.gather(outputs, inputs, options(dist.GatherOptions, rootRank=gloo.rank()))


def scatter(gloo, outputs, inputs, root=None):
    root = gloo.rank() if root is None else root
    return gloo.scatter(outputs, inputs, options(dist.ScatterOptions, rootRank=root))


def gather_coalesced(outputs, inputs):
    return dist.all_gather_coalesced(outputs, inputs)


DOUBLE = torch.float64
REFUSED = {
    "broadcast-no_tensor": ("root tensor", lambda g: broadcast(g, [])),
    "broadcast-root_tensor": ("root tensor", lambda g: broadcast(g, [ones()], rootTensor=1)),
    "broadcast-types": ("tensor type", lambda g: broadcast(g, [ones(), ones(2, DOUBLE)])),
    "broadcast-sizes": ("tensor size", lambda g: broadcast(g, [ones(), ones(3)])),
    "all_reduce-no_tensor": ("non-empty", lambda g: g.allreduce([])),
    "all_reduce-types": ("tensor type", lambda g: g.allreduce([ones(), ones(2, DOUBLE)])),
    "all_reduce-sizes": ("tensor size", lambda g: g.allreduce([ones(), ones(3)])),
    "reduce-root_tensor": ("root tensor", lambda g: reduce(g, [ones()], rootTensor=1)),
    "reduce-two_tensors": ("single-element", lambda g: reduce(g, [ones(), ones()])),
    "all_gather-no_tensor": ("non-empty", lambda g: g.allgather([], [])),
    "all_gather-lists": ("same length", lambda g: g.allgather([[ones()] * 2] * 2, [ones()])),
    "all_gather-shape": ("tensor size", lambda g: dist.all_gather([ones(), ones(3)], ones())),
    "gather-two_inputs": ("single-element", lambda g: gather(g, [[ones()] * 2], [ones()] * 2)),
    "gather-no_list": ("single-element", lambda g: gather(g, [], [ones()])),
    "gather-shape": ("tensor size", lambda g: gather(g, [[ones(), ones(3)]], [ones()])),
    "scatter-two_outputs": ("single-element", lambda g: scatter(g, [ones()] * 2, [[ones()] * 2])),
    "scatter-shape": ("tensor size", lambda g: scatter(g, [ones()], [[ones(), ones(3)]])),
    "scatter-list_off_root": (
        "empty input on non-root",
        lambda g: scatter(g, [ones()], [[ones()] * 2], root=1 - g.rank()),
    ),
    "all_reduce_coalesced-types": (
        "same type",
        lambda g: g.allreduce_coalesced([ones(), ones(2, DOUBLE)]),
    ),
    "all_reduce_coalesced-sparse": ("layout", lambda g: g.allreduce_coalesced([sparse()])),
    "all_gather_coalesced-lists": ("world size", lambda g: gather_coalesced([[ones()]], [ones()])),
    "all_gather_coalesced-nesting": ("list", lambda g: gather_coalesced([ones()] * 2, [ones()])),
    "all_gather_coalesced-shape": (
        "invalid size",
        lambda g: gather_coalesced([[ones(3)]] * 2, [ones()]),
    ),
    "all_reduce-sparse_max": (
        "unsupported reduction",
        lambda g: dist.all_reduce(sparse(), dist.ReduceOp.MAX),
    ),
    "all_reduce-sparse_and_dense": ("tensor layout", lambda g: g.allreduce([ones(), sparse()])),
    "all_reduce-sparse_sizes": ("tensor size", lambda g: g.allreduce([sparse(), sparse(3)])),
    "send-gaps": ("contiguous", lambda g: dist.send(ones(4)[::2], 1 - g.rank())),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(gloo, case):
    text, call = REFUSED[case]
    with pytest.raises((RuntimeError, ValueError, TypeError), match=text):
        call(gloo)


def test_all_to_all_single_refuses_a_transposed_input():
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_to_all_single(torch.ones(2, 4), torch.ones(4, 2).T)


def test_all_gather_and_gather_read_a_column(world):
    """The bases let a backend refuse a view with gaps. Gloo does not."""
    matrices = torch.arange(world.size * 12).view(world.size, 4, 3)
    column, slots = matrices[world.rank, :, 1], torch.zeros(world.size, 4, dtype=torch.int64)
    dist.all_gather(list(slots), column)
    assert_values(slots, matrices[:, :, 1], "all_gather")
    slots.zero_()
    dist.gather(column, list(slots) if world.rank == 1 else None, 1)
    assert_values(slots, matrices[:, :, 1] * world.rank, "gather")
