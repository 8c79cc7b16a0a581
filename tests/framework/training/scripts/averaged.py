"""A regression under Lightning Fabric, which keeps a moving average of its weights."""

import os

import torch
import torch.nn.functional as F
from lightning_fabric import Fabric
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

fabric = Fabric(accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]))
fabric.launch()
fabric.seed_everything(3)
net = nn.Sequential(nn.Linear(6, 24), nn.SiLU(), nn.Dropout(0.1), nn.Linear(24, 2))
average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9))
model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), 1e-2))
data = TensorDataset(torch.randn(48, 6), torch.randn(48, 2))
for inputs, targets in fabric.setup_dataloaders(DataLoader(data, 4, shuffle=True)):
    optimizer.zero_grad()
    fabric.backward(F.smooth_l1_loss(model(inputs), targets))
    optimizer.step()
    average.update_parameters(net)
fabric.save("final.ckpt", {"model": average})
