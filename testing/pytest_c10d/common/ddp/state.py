"""Tests of how DDP keeps a model's parameters and buffers the same on all ranks."""

import io

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present
from torch.nn.parallel import DistributedDataParallel

from ... import World
from .. import compat, training
from ..compare import assert_values
from ..peers import meet
from ..training import WIDTH, Batch
from .trainer import Trainer, Weights


class _Buffered(nn.Linear):
    """A model that records in `seen` what its buffers held when the forward pass began."""

    def __init__(self, buffers: dict[str, Tensor]) -> None:
        super().__init__(WIDTH, 3)
        self.seen: dict[str, Tensor] = {}
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, input: Tensor) -> Tensor:
        self.seen = {name: value.clone() for name, value in self.named_buffers()}
        return super().forward(input)


def _buffers(world: World, rank: int, step: int) -> dict[str, Tensor]:
    noise = Batch(rank, step, world.device).random(33)
    buffers = {"mean": noise, "count": (noise * 2**24).long() * (2**31 + 1), "mask": noise > 0}
    return {n: b for n, b in buffers.items() if world.backend.supports("broadcast", b.dtype)}


def _assert_same(got: dict[str, Tensor], wanted: dict[str, Tensor], what: str) -> None:
    __tracebackhide__ = True
    assert list(got) == list(wanted)
    for name in wanted:
        assert_values(got[name], wanted[name], f"{what}: {name}")


class StateTests:
    """Tests of DDP's construction, of buffers, and of saving and restoring a model."""

    @pytest.mark.ranks(3)
    def test_ddp_starts_from_rank_0(self, world: World) -> None:
        """Construction gives every rank rank 0's parameters and buffers, bit for bit."""

        def build(rank: int) -> nn.Module:
            return training.seeded(lambda: _Buffered(_buffers(world, rank, 0)), rank, world.device)

        ddp = DistributedDataParallel(build(world.rank))
        _assert_same(ddp.module.state_dict(), build(0).state_dict(), "DDP construction")

    @pytest.mark.ranks(3)
    def test_ddp_buffers_follow_rank_0(self, world: World) -> None:
        """Each forward starts from rank 0's buffers, unless their syncing is turned off."""
        for synced in (True, False):
            model = _Buffered(_buffers(world, world.rank, 0)).to(world.device)
            ddp = DistributedDataParallel(model, **compat.ddp_buffer_sync(synced))
            for step in (1, 2, 3):
                for name, value in _buffers(world, world.rank, step).items():
                    model.get_buffer(name).copy_(value)
                training.squared_error(ddp, Batch(world.rank, step, world.device)).backward()
                wanted = _buffers(world, 0 if synced else world.rank, step)
                _assert_same(model.seen, wanted, f"DDP forward {step}, buffer sync {synced}")

    def test_ddp_batch_norm_two_forwards(self, world: World) -> None:
        """Syncing batch norm's buffers in a second forward keeps the first one's graph valid."""

        def build() -> nn.Module:
            return nn.Sequential(nn.Linear(WIDTH, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))

        def loss(model: nn.Module, batch: Batch) -> Tensor:
            return batch.error(model(batch.inputs) + model(batch.random(5, WIDTH, salt=2)))

        Trainer(world, build, loss).train()

    def test_ddp_lazy_parameters_refused(self, world: World) -> None:
        """DDP refuses parameters that have no shape yet."""
        with pytest.raises(RuntimeError, match="uninitialized parameters"):
            DistributedDataParallel(nn.LazyLinear(3, device=world.device))

    @pytest.mark.ranks(diagnose=False)
    @pytest.mark.parametrize("difference", ["strides", "sizes"])
    def test_ddp_unlike_rank_0_refused(self, world: World, difference: str) -> None:
        """Construction raises on a rank whose parameter is laid out unlike rank 0's."""
        template = torch.empty(2, 3, 4, 5)
        model = Weights(template).to(world.device)
        if world.rank == 0:
            DistributedDataParallel(model)
            return
        strided = template.to(memory_format=torch.channels_last)
        unlike = Weights(strided if difference == "strides" else torch.empty(2, 3, 5, 4))
        with pytest.raises(RuntimeError) as raised:
            DistributedDataParallel(unlike.to(world.device))
        if f"not to match {difference}" not in str(raised.value):
            # Another exception, such as for a missing operation, is an error and no wrong answer.
            raise raised.value
        # Rank 0 has not noticed the mismatch, and has gone on to broadcast its weights.
        dist.broadcast(torch.empty(template.numel(), device=world.device), 0)

    def test_ddp_state_dict(self, world: World) -> None:
        """A saved state resumes training in a new wrapper, and loads into a bare model."""
        trainer = Trainer(world)
        trainer.train(2)
        if world.rank == 0:
            saved = io.BytesIO()
            torch.save(trainer.ddp.state_dict(), saved)
            world.store.set("saved", saved.getvalue())  # type: ignore[arg-type]
        state = torch.load(io.BytesIO(world.store.get("saved")), map_location=world.device)

        resumed = Trainer(world)
        resumed.ddp.load_state_dict(state)
        resumed.twin = trainer.twin
        resumed.steps = trainer.steps
        resumed.train()

        bare = training.perceptron().to(world.device)
        consume_prefix_in_state_dict_if_present(state, "module.")
        bare.load_state_dict(state)
        training.assert_tensors(world, bare.state_dict(), trainer.module.state_dict(), "loaded")

    def test_ddp_after_new_default_group(self, world: World) -> None:
        """A model can be wrapped again, and trained on, after its group was replaced."""
        trainer = Trainer(world)
        trainer.train(2)
        del trainer.ddp
        meet(world, "trained")
        world.destroy_group()
        world.init_group(store=dist.PrefixStore("second", world.store))
        trainer.ddp = DistributedDataParallel(trainer.module)
        trainer.train()
