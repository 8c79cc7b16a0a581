import os

import pytest
import torch
from work import BODY, COUNT, SIZE


def body(world):
    BODY(world.rank)


@pytest.mark.parametrize("number", range(COUNT))
def test_ddp(run_ranks, number):
    getattr(run_ranks, os.environ["HOW"])(SIZE, body)


def train(world, steps):
    torch.manual_seed(0)
    layers = (one for _ in range(10) for one in (torch.nn.Linear(1000, 1000), torch.nn.Tanh()))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for _ in range(steps):
        inputs, targets = torch.randn(2, 8, 1000).chunk(world.size, 1)[world.rank]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def train_one_tensor(world):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5000, 5000, bias=False))
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.randn(2, 4, 5000):
        optimizer.zero_grad()
        model(batch.chunk(world.size)[world.rank]).square().mean().backward()
        optimizer.step()
        model.module.weight.data.mul_(0.999)


def test_hundred_megabytes(run_ranks):
    run_ranks.compare(2, train_one_tensor, timeout=600)


@pytest.mark.parametrize("steps", [3, 30])
def test_ten_million(run_ranks, steps):
    run, reference = (run_ranks.record(size, train, steps, timeout=600) for size in (2, 1))
    run.assert_trains_like(reference)
