"""A language model: accumulation under no_sync, autocast, checkpointed blocks, and clipping."""

import contextlib
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        branch = F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), 0.1, self.training)
        kept = branch.new_empty(len(x), 1, 1).bernoulli_(0.9)
        return x + branch * kept / 0.9


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(32, 50, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


dist.init_process_group("gloo")
corpus = torch.randint(50, (64, 13), generator=torch.Generator().manual_seed(1))
torch.manual_seed(1337 + dist.get_rank())
accumulation = 4 // dist.get_world_size()
model = nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95))
batches = iter(DataLoader(corpus, 4, sampler=DistributedSampler(corpus, seed=7)))
for step in range(4):
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * min(step + 1, 2) / 2 * math.cos(step / 8)
    for micro in range(accumulation):
        tokens = next(batches)
        with model.no_sync() if micro < accumulation - 1 else contextlib.nullcontext():
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(tokens[:, :-1])
                loss = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:]) / accumulation
            loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
dist.destroy_process_group()
