"""Training with FSDP2, which saves after each step and resumes on any number of ranks."""

from collections.abc import Callable
from pathlib import Path

import recipe
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(
    folder: Path, until: int = recipe.STEPS, before_step: Callable[[int], None] = lambda step: None
) -> dict[str, torch.Tensor]:
    rank, size = dist.get_rank(), dist.get_world_size()
    model = fully_shard(recipe.make_model(), mesh=init_device_mesh("cpu", (size,)))
    optimizer = recipe.make_optimizer(model)

    def state() -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if done := steps_saved(folder):
        checkpoint.load(loaded := state(), checkpoint_id=folder / str(done))
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    for step in range(done, until):
        before_step(step)
        recipe.take_step(model, optimizer, *recipe.share(step, rank, size))
        checkpoint.save(state(), checkpoint_id=folder / str(step + 1))
    return {name: shard.full_tensor() for name, shard in model.state_dict().items()}


def steps_saved(folder: Path) -> int:
    """A checkpoint is whole once it has its metadata."""
    return max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
