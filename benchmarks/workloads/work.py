"""The test bodies, the same under every harness."""

import os

import torch
import torch.distributed as dist

COUNT = int(os.environ.get("TESTS", "1"))
SIZE = int(os.environ.get("RANKS", "2"))


def all_reduce(rank):
    tensor = torch.tensor([rank + 1.0])
    dist.all_reduce(tensor)
    assert tensor.item() == SIZE * (SIZE + 1) / 2


def ddp(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.full((2, 4), rank + 1.0)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.module.weight.grad, torch.full((4, 4), SIZE + 1.0))


def steps(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(int(os.environ["STEPS"])):
        optimizer.zero_grad()
        model(torch.full((2, 4), rank + 1.0)).sum().backward()
        optimizer.step()


def fsdp(rank):
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    for module in (*model, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.full((8, 64), rank + 1.0)).sum().backward()
        optimizer.step()
    assert model[0].weight.full_tensor().isfinite().all()


BODIES = {"all_reduce": all_reduce, "ddp": ddp, "steps": steps, "fsdp": fsdp}
BODY = BODIES[os.environ.get("BODY", "all_reduce")]
