"""Train with DDP: torchrun --nproc-per-node 2 train_ddp.py weights.pt"""

import os
import sys

import recipe
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

if __name__ == "__main__":
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo")
    model = DistributedDataParallel(recipe.make_model())
    optimizer = recipe.make_optimizer(model)
    for step in range(recipe.STEPS):
        loss = recipe.take_step(model, optimizer, *recipe.share(step, rank, size))
        print(f"step {step}: loss {loss:.4f}")
    if rank == 0:
        torch.save(model.module.state_dict(), sys.argv[1])
    dist.destroy_process_group()
