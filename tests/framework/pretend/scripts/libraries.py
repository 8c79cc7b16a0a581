"""Trains under one of three libraries, each left to find the GPUs, and prints what it has found."""

import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=40, n_positions=8, n_embd=16, n_layer=1, n_head=2))
data = [{"input_ids": row, "labels": row} for row in torch.randint(40, (16, 8))]
optimizer, loader = torch.optim.AdamW(model.parameters()), DataLoader(data, 4, pin_memory=True)
first = model.lm_head.weight.detach().clone()
weight = model.lm_head.weight

if sys.argv[1] == "trainer":
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(sys.argv[2], fp16=True, save_steps=1, report_to="none")
    Trainer(model, arguments, train_dataset=data).train()
else:
    if sys.argv[1] == "accelerate":
        from accelerate import Accelerator

        library = Accelerator(mixed_precision="bf16")
        model, optimizer, loader = library.prepare(model, optimizer, loader)
    else:
        from lightning_fabric import Fabric

        library = Fabric(accelerator="cuda", devices=2, strategy="ddp", precision="16-mixed")
        library.launch()
        model, optimizer = library.setup(model, optimizer)
        loader = library.setup_dataloaders(loader)
    for batch in [*loader] * 3:
        library.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
print(dist.get_backend(), weight.device, not torch.equal(weight.cpu(), first))
