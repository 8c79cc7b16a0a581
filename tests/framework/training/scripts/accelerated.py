"""A text classifier under accelerate, with batches that are padded to their longest."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, mask, tokens):
        return self.head(self.layer(self.embed(tokens), src_key_padding_mask=~mask)[:, 0])


def collate(rows):
    tokens = nn.utils.rnn.pad_sequence([row for row, _ in rows], True, padding_value=1)
    return {"mask": tokens != 1, "tokens": tokens}, torch.tensor([label for _, label in rows])


accelerator = Accelerator(cpu=True)
set_seed(0)
rows = [(torch.randint(2, 30, (3 + number * 7 % 11,)), number % 3) for number in range(32)]
model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
loader = DataLoader(rows, 4, shuffle=True, collate_fn=collate)
total = 2 * len(loader)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
for epoch in range(2):
    for inputs, labels in loader:
        accelerator.backward(F.cross_entropy(model(**inputs), labels))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    accelerator.save_state(f"epoch_{epoch}")
accelerator.end_training()
