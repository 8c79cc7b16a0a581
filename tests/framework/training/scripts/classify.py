"""An image classifier: BatchNorm, dropout, random flips, validation, and resuming by itself."""

import os
import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Images(Dataset):
    def __init__(self, count, train):
        source = torch.Generator().manual_seed(count)
        self.images = torch.randn(count, 3, 8, 8, generator=source)
        self.labels = torch.randint(5, (count,), generator=source)
        self.train = train

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        if self.train and random.random() < 0.5:
            image = image.flip(-1)
        return image, self.labels[index]


dist.init_process_group("gloo")
model = nn.Sequential(
    *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(72, 5)),
)
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
first = 0
if os.path.exists("runs/last.pt"):
    saved = torch.load("runs/last.pt")
    for part, state in zip((model, optimizer, scheduler), saved["parts"], strict=True):
        part.load_state_dict(state)
    first = saved["epoch"] + 1
train, held_out = Images(48, train=True), Images(16, train=False)
sampler = DistributedSampler(train)
loader = DataLoader(train, batch_size=8, sampler=sampler)
for epoch in range(first, 2):
    if sampler:
        sampler.set_epoch(epoch)
    model.train()
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    scheduler.step()
    model.eval()
    correct = torch.zeros(())
    with torch.no_grad():
        for images, labels in DataLoader(held_out, 8, sampler=DistributedSampler(held_out)):
            correct += (model(images).argmax(1) == labels).sum()
    dist.all_reduce(correct)
    if dist.get_rank() == 0:
        os.makedirs("runs", exist_ok=True)
        parts = [part.state_dict() for part in (model, optimizer, scheduler)]
        torch.save({"parts": parts, "epoch": epoch}, "runs/last.pt.tmp")
        os.replace("runs/last.pt.tmp", "runs/last.pt")
dist.destroy_process_group()
