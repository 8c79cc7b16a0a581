"""A small GPT-2 under the Trainer of transformers, with a batch size for each device."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=40, n_positions=16, n_embd=16, n_layer=1, n_head=2))
rows = torch.randint(40, (32, 12))
# A prompt of its own length is left out of each row's loss.
masked = [row.masked_fill(torch.arange(12) < at * 5 % 11, -100) for at, row in enumerate(rows)]
data = [{"input_ids": row, "labels": labels} for row, labels in zip(rows, masked, strict=True)]
arguments = TrainingArguments(
    "output",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    average_tokens_across_devices=True,
    num_train_epochs=1,
    warmup_steps=1,
    save_steps=2,
    use_cpu=True,
    ddp_backend="gloo",
    report_to="none",
    disable_tqdm=True,
)
has_checkpoint = os.path.isdir("output") and bool(os.listdir("output"))
Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=has_checkpoint)
