"""An LSTM under ZeRO, with a loader's worker, on a dataset that two ranks cannot divide."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 12, num_layers=2, dropout=0.3, batch_first=True)
        self.head = nn.Linear(12, 3)

    def forward(self, series):
        return self.head(self.lstm(series)[0][:, -1])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(29, 6, 3), torch.randn(29, 3))
    model = nn.parallel.DistributedDataParallel(Forecaster())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.RMSprop, lr=1e-3)
    sampler = DistributedSampler(data, seed=0)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for series, targets in DataLoader(data, 4, sampler=sampler, num_workers=1):
            optimizer.zero_grad()
            F.mse_loss(model(series), targets).backward()
            optimizer.step()
    dist.destroy_process_group()
