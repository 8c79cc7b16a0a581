"""DDP steps of a transformer of width 128, on a GPU if there seems to be one."""

import itertools
import os
import statistics
import time

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

BACKEND = "nccl" if torch.cuda.is_available() else "gloo"
LAYERS, STEPS = int(os.environ.get("LAYERS", 4)), int(os.environ.get("STEPS", 30))


def batches():
    torch.manual_seed(0)
    rows = torch.randint(256, (160, 33))
    loader = DataLoader(rows, 8, sampler=DistributedSampler(rows))
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


def resident():
    """Of this rank, and above its server and that one's keeper, the controller."""
    own = psutil.Process()
    return own.memory_info().rss + own.parents()[2].memory_info().rss


@pytest.mark.ranks(2, backend=BACKEND, timeout=600)
def test_steps(world, record_property):
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), LAYERS
    )
    net = nn.Sequential(nn.Embedding(256, 128), encoder, nn.Linear(128, 256))
    model = nn.parallel.DistributedDataParallel(net.to(world.device))
    optimizer = torch.optim.AdamW(model.parameters())
    seconds = []
    for step, tokens in zip(range(1, STEPS + 1), batches(), strict=False):
        begun = time.perf_counter()
        tokens = tokens.to(world.device)
        nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - begun)
        if step in (100, 1000) and world.rank == 0:
            record_property("resident", resident())
    record_property("step", statistics.median(seconds))
