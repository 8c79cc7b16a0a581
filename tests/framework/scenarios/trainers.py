"""One model under three libraries, as a script that knows nothing of this project."""

import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

library, folder, *bug = sys.argv[1:]
size = int(os.environ["WORLD_SIZE"])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.GELU(), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels) * (size if bug else 1)}


torch.manual_seed(0)
model = Model()
data = [{"x": torch.randn(5), "labels": torch.randn(1)} for _ in range(24)]
optimizer, loader = torch.optim.AdamW(model.parameters(), 0.01), DataLoader(data, 8 // size)

if library == "trainer":
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=8 // size,
        num_train_epochs=1,
        warmup_steps=1,
        max_grad_norm=0,
        use_cpu=True,
        ddp_backend="gloo",
        save_strategy="no",
        report_to="none",
    )
    Trainer(model, arguments, train_dataset=data).train()
    sys.exit()
if library == "accelerate":
    from accelerate import Accelerator

    engine = Accelerator(cpu=True)
    model, optimizer, loader = engine.prepare(model, optimizer, loader)
else:
    from lightning_fabric import Fabric

    engine = Fabric(accelerator="cpu", devices=size, strategy="ddp")
    engine.launch()
    (model, optimizer), loader = engine.setup(model, optimizer), engine.setup_dataloaders(loader)
for batch in loader:
    optimizer.zero_grad()
    engine.backward(model(**batch)["loss"])
    optimizer.step()
