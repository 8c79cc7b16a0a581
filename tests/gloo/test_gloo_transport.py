"""The collectives under gloo's other ways of connecting, and on CUDA tensors."""

import dataclasses
import sys

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import GLOO, requires_gloo, skip_if_lt_x_gpu
from pytest_c10d.common.comm.kit.call import COLLECTIVES, OPERATIONS
from pytest_c10d.common.comm.kit.party import Party
from pytest_c10d.common.compare import assert_values

pytestmark = [requires_gloo, pytest.mark.filterwarnings("ignore:.*_coalesced` will be deprecated")]

LAZY = dataclasses.replace(
    GLOO, name="gloo_lazy", backend="gloo", env={"TORCH_GLOO_LAZY_INIT": "1"}
)
CUDA = dataclasses.replace(GLOO, name="gloo_cuda", backend="gloo", device="cuda")


def check_each(world, operations):
    party = Party(world)
    for call in filter(party.supports, map(party.call, operations)):
        for root in party.roots(call.operation):
            party.check(call.but(root=root))
        party.check(call.but(shape=(70001,), async_op=True))
    party.share()


@pytest.mark.skipif(sys.platform != "linux", reason="libuv, gloo's transport here, is never lazy")
@pytest.mark.ranks(3, backend=LAZY)
def test_lazy_connections(world):
    check_each(world, OPERATIONS)


@pytest.mark.ranks(2, backend=GLOO)
def test_several_devices_and_threads(world):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1") for _ in range(3)]
    options._threads = 4
    store = dist.PrefixStore("devices", world.store)
    party = Party(world)
    group = dist.ProcessGroupGloo(store, world.rank, world.size, options)
    assert len(group.options._devices) == 3
    # Gloo takes its devices in turn, so these reach each of them several times.
    tensors = [torch.arange(1031) * (world.rank + 1) + call for call in range(12)]
    for work in [group.allreduce([tensor]) for tensor in tensors]:
        work.wait()
    for call, tensor in enumerate(tensors):
        assert_values(tensor, torch.arange(1031) * 3 + 2 * call, f"all_reduce {call}")
    party.share()


@skip_if_lt_x_gpu(2)
@pytest.mark.ranks(2, backend=CUDA)
class TestCudaTensors:
    """Never run on a GPU."""

    def test_collectives(self, world):
        check_each(world, [name for name in COLLECTIVES if not name.endswith("_coalesced")])

    def test_sparse_all_reduce(self, world):
        dense = torch.eye(4).roll(world.rank, 0) * (world.rank + 1)
        tensor = dense.to_sparse().to(world.device)
        dist.all_reduce(tensor)
        assert_values(tensor, torch.eye(4) + 2 * torch.eye(4).roll(1, 0), "sparse all_reduce")

    def test_all_reduce_coalesced_is_refused(self, world):
        with pytest.raises(RuntimeError, match="device type"):
            dist.all_reduce_coalesced([torch.ones(3, device=world.device)])
