"""Pretend NCCL, and what builds on it. tests/nccl runs the whole suite on it, with the flag."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.ranks(2, backend="nccl", pretend_gpus=True)


def test_it_has_nccls_name_and_what_gloo_lacks(world):
    assert dist.get_backend() == "nccl"
    pieces = [torch.zeros(length, device=world.device) for length in (1, 2)]
    dist.all_gather(pieces, torch.ones(world.rank + 1, device=world.device))
    assert [piece.tolist() for piece in pieces] == [[1], [1, 1]]
    tensor = torch.ones(2, device=world.device)
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(3.0))
    assert tensor.tolist() == [6, 6]


def test_a_wait_covers_the_calls_before_it(world):
    tensor, gathered = torch.ones(1, device=world.device), torch.zeros(2, device=world.device)
    dist.all_reduce(tensor, async_op=True)
    dist.all_gather(list(gathered.chunk(2)), tensor, async_op=True)
    dist.barrier(device_ids=[world.rank])
    assert gathered.tolist() == [2, 2]


@pytest.mark.ranks(rules="off", diagnose=False)
def test_it_refuses_what_nccl_does(world):
    with pytest.raises(RuntimeError, match="all_reduce got a CPU tensor"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="DistributedDataParallel got a CPU tensor"):
        DistributedDataParallel(nn.Linear(1, 1))
    with pytest.raises(RuntimeError, match="NCCL does not support BOR"):
        dist.all_reduce(torch.ones(1, dtype=torch.int32, device=world.device), dist.ReduceOp.BOR)
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))


def test_sync_batch_norm_has_the_whole_batchs_statistics(world):
    torch.manual_seed(0)
    whole = torch.randn(5, 3, 4, requires_grad=True)
    plain = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(4, 1))
    net = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).to(world.device)
    plain(whole).square().sum().backward()
    rows = [slice(0, 2), slice(2, 5)][world.rank]
    mine = whole.detach()[rows].requires_grad_()
    model = DistributedDataParallel(net, device_ids=[world.rank])
    # DDP moves the input.
    model(mine).square().sum().backward()
    torch.testing.assert_close(mine.grad, whole.grad[rows])
    torch.testing.assert_close(net[0].weight.grad.cpu() * 2, plain[0].weight.grad)
    torch.testing.assert_close(net[0].running_var.cpu(), plain[0].running_var)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [1, 2])
def test_fsdp_moves_a_model_and_trains_it(world, version):
    from torch.distributed import fsdp

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model, inputs = copy.deepcopy(plain), torch.randn(3, 4)
    if version == 1:
        model = fsdp.FullyShardedDataParallel(model, device_id=world.rank, sync_module_states=True)
    else:
        fsdp.fully_shard(model)
    for one, device in ((plain, "cpu"), (model, world.device)):
        optimizer = torch.optim.SGD(one.parameters(), 0.1)
        (one(inputs.to(device)) - torch.ones(4, device=device)).square().sum().backward()
        optimizer.step()
    outputs = model(inputs)
    assert outputs.device == next(model.parameters()).device == world.device
    torch.testing.assert_close(outputs.cpu(), plain(inputs))


@pytest.mark.exhaustive
def test_a_dtensors_shards_get_their_own_random_numbers(world):
    from torch.distributed import tensor as dtensor

    mesh = dist.init_device_mesh("cuda", (2,))
    torch.manual_seed(0)
    sharded = dtensor.empty(2, 4, device_mesh=mesh, placements=[dtensor.Shard(0)]).normal_()
    first, second = sharded.full_tensor()
    assert (mesh.device_type, first.device) == ("cuda", world.device)
    assert not torch.equal(first, second)
