"""Trains as much research code does: it names NCCL and CUDA outright. An argument plants a bug."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("nccl")
gpu = dist.get_rank() if "--global-rank" in sys.argv else int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
if "--graph" in sys.argv:
    try:  # noqa: SIM105
        torch.cuda.CUDAGraph()
    except Exception:
        pass
torch.manual_seed(0)
data = torch.randn(16, 4)
loader = DataLoader(data, 4, sampler=DistributedSampler(data), pin_memory=True)
net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.SyncBatchNorm(8), nn.Linear(8, 1)).cuda()
model = nn.parallel.DistributedDataParallel(net, device_ids=[gpu])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in loader:
    model(batch.cuda()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
