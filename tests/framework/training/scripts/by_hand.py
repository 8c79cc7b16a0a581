"""No wrapper: it divides a global batch, and reduces its gradients itself."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
model = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 3), nn.LogSoftmax(1))
for parameter in model.parameters():
    dist.broadcast(parameter.data, 0)
source = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(64, 10, generator=source), torch.arange(64) % 3)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
for inputs, labels in DataLoader(Subset(data, range(rank, 64, size)), 16 // size):
    optimizer.zero_grad()
    F.nll_loss(model(inputs), labels).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= size
    optimizer.step()
dist.destroy_process_group()
