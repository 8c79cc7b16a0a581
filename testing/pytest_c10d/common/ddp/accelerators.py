"""Tests of the parts of DDP that depend on the model's device."""

from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from ... import World
from .. import training
from ..devices import skip_on_cpu
from ..training import WIDTH, Batch
from .trainer import Trainer


class _Sequences(nn.Linear):
    """A model that takes packed sequences."""

    def __init__(self) -> None:
        super().__init__(WIDTH, 3)

    def forward(self, input: Any) -> Tensor:
        assert isinstance(input, PackedSequence)
        assert input.batch_sizes.device.type == "cpu"
        return super().forward(input.data)


class AcceleratorTests:
    """Tests of `device_ids`, of moving inputs to the device, and of SyncBatchNorm."""

    def test_ddp_device_ids(self, world: World) -> None:
        """`device_ids` may be absent or empty, or name a GPU by index or as a device."""
        on_gpu = world.device.type != "cpu"
        choices: list[list[int | torch.device] | None] = [None, []]
        if on_gpu:
            choices += [[world.device.index], [world.device]]
        for ids in choices:
            Trainer(world, device_ids=ids).train()
        with pytest.raises(ValueError, match="device_ids"):
            Trainer(world, device_ids=[0, 1] if on_gpu else [0])

    def test_ddp_packed_sequence(self, world: World) -> None:
        """A packed sequence reaches the model still packed, and on the device in `device_ids`."""

        def loss(model: nn.Module, batch: Batch) -> Tensor:
            packed: Any = pack_sequence([batch.random(n, WIDTH, salt=n).cpu() for n in (4, 3, 2)])
            wrapped = isinstance(model, DistributedDataParallel)
            return batch.error(model(packed if wrapped else packed.to(batch.device)))

        ids = None if world.device.type == "cpu" else [world.device]
        Trainer(world, _Sequences, loss, device_ids=ids).train()

    @pytest.mark.c10d_needs("all_gather_single")
    def test_ddp_sync_batch_norm_empty_batches(self, world: World) -> None:
        """SyncBatchNorm, which needs a GPU, copes when some or all ranks have no rows."""
        skip_on_cpu(world)
        module = nn.SyncBatchNorm(WIDTH, device=world.device)
        ddp = DistributedDataParallel(module, device_ids=[world.device])
        for step, rows in enumerate([(5, 3), (0, 4), (4, 0), (0, 0)]):
            shards = [Batch(r, step, world.device).random(n, WIDTH) for r, n in enumerate(rows)]
            ddp.zero_grad()
            output = ddp(shards[world.rank].clone().requires_grad_())
            output.square().sum().backward()
            state = {**training.gradients(module), **dict(module.named_buffers())}
            for name, tensor in state.items():
                assert tensor is None or tensor.isfinite().all(), f"{name} after {rows} rows"
            if rows[world.rank]:
                whole = nn.functional.batch_norm(torch.cat(shards), None, None, training=True)
                wanted = {"SyncBatchNorm": whole.split(rows)[world.rank]}
                training.assert_tensors(world, {"SyncBatchNorm": output}, wanted, "output")
