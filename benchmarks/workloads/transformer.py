"""DDP steps of a transformer with 4 layers of width 128, on a GPU if there seems to be one."""

import statistics
import time

import pytest
import torch
from torch import nn

BACKEND = "nccl" if torch.cuda.is_available() else "gloo"


@pytest.mark.ranks(2, backend=BACKEND)
def test_steps(world, record_property):
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    net = nn.Sequential(
        nn.Embedding(256, 128), nn.TransformerEncoder(layer, 4), nn.Linear(128, 256)
    )
    model = nn.parallel.DistributedDataParallel(net.to(world.device))
    optimizer = torch.optim.AdamW(model.parameters())
    seconds = []
    for tokens in torch.randint(256, (30, 8, 33)):
        begun = time.perf_counter()
        tokens = tokens.to(world.device)
        nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - begun)
    record_property("step", statistics.median(seconds))
