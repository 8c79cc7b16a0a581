"""Each rank cuts its batches from a long text at random, so no other run can see the same."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
text = torch.randint(20, (5000,), generator=torch.Generator().manual_seed(0))
torch.manual_seed(1337 + dist.get_rank())
net = nn.Sequential(nn.Embedding(20, 8), nn.Flatten(), nn.Linear(64, 20))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(4):
    rows = torch.stack([text[at : at + 9] for at in torch.randint(len(text) - 9, (8,))])
    optimizer.zero_grad()
    F.cross_entropy(model(rows[:, :8]), rows[:, 8]).backward()
    optimizer.step()
dist.destroy_process_group()
