"""The same training through two libraries. Each gives the model that it has trained."""

import recipe
from torch import nn
from torch.utils.data import DataLoader


def with_accelerate() -> nn.Module:
    from accelerate import Accelerator

    # On CPU, accelerate runs each rank alone unless it is told so.
    accelerator = Accelerator(cpu=True)
    model = recipe.make_model()
    loader = DataLoader(recipe.make_data(), recipe.BATCH // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, recipe.make_optimizer(model), loader)
    for batch in loader:
        recipe.take_step(model, optimizer, *batch, accelerator.backward)
    return accelerator.unwrap_model(model)


def with_fabric(devices: int, nodes: int) -> nn.Module:
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=devices, num_nodes=nodes)
    fabric.launch()
    plain = recipe.make_model()
    model, optimizer = fabric.setup(plain, recipe.make_optimizer(plain))
    loader = DataLoader(recipe.make_data(), recipe.BATCH // fabric.world_size)
    for batch in fabric.setup_dataloaders(loader):
        recipe.take_step(model, optimizer, *batch, fabric.backward)
    return plain
