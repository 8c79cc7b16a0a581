"""One small model and its data. Every way of training here must reach the same weights."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

BATCH = 16
STEPS = 6


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    # With momentum, so that a resumed job that lost the optimizer's state goes astray.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def make_data() -> TensorDataset:
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(BATCH * STEPS, 8, generator=generator)
    return TensorDataset(inputs, inputs @ torch.randn(8, 4, generator=generator))


def share(step: int, rank: int, size: int) -> tuple[torch.Tensor, ...]:
    """One rank's part of a step's batch."""
    return make_data()[step * BATCH + rank : (step + 1) * BATCH : size]


def take_step(model, optimizer, inputs, targets, backward=torch.Tensor.backward) -> float:
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    backward(loss)
    optimizer.step()
    return loss.item()


def train_alone() -> dict[str, torch.Tensor]:
    model = make_model()
    optimizer = make_optimizer(model)
    for step in range(STEPS):
        take_step(model, optimizer, *share(step, 0, 1))
    return model.state_dict()
