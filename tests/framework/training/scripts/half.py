"""float16 with a GradScaler and a rate by the world size. On one rank it is not distributed."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

world_size = int(os.environ.get("WORLD_SIZE", 1))
if world_size > 1:
    dist.init_process_group("gloo")
torch.manual_seed(42)
data = TensorDataset(torch.randn(64, 12), torch.randn(64, 2) * 3)
net = model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 2))
if world_size > 1:
    model = nn.parallel.DistributedDataParallel(net)
sampler = DistributedSampler(data, seed=42) if world_size > 1 else None
loader = DataLoader(data, 8, shuffle=sampler is None, sampler=sampler, drop_last=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3 * world_size, fused=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(loader))
scaler = torch.amp.GradScaler("cpu")
for epoch in (1, 2):
    if sampler:
        sampler.set_epoch(epoch)
    for inputs, targets in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(inputs), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
if world_size > 1:
    dist.destroy_process_group()
