"""Tests of DDP's PowerSGD hooks."""

import itertools
from typing import Any

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as powersgd

from ... import World
from ..training import Batch
from .trainer import Trainer, Weights

_SIDE = 16
_START = 2


def _train(world: World, hook: Any, vectors: int, **options: bool) -> None:
    """Trains with a hook, on gradients that differ by rank and whose mean compresses exactly."""
    __tracebackhide__ = True

    def loss(model: nn.Module, batch: Batch) -> Any:
        # The gradient is a rank-1 matrix. Only a factor differs between steps and between ranks.
        column, row = Batch(0, 0, batch.device).random(2, _SIDE)
        matrix = torch.outer(column, row) * (1 + batch.random(1).abs())
        return model([matrix, *batch.random(vectors, _SIDE)])

    templates = [torch.empty(_SIDE, _SIDE), *torch.empty(vectors, _SIDE)]
    trainer = Trainer(world, lambda: Weights(*templates), loss)
    state = powersgd.PowerSGDState(None, start_powerSGD_iter=_START, **options)
    trainer.ddp.register_comm_hook(state, hook)
    trainer.train(_START + 3)
    _, before, after = state.compression_stats()
    assert after < before, f"nothing was compressed with {options}"


def _mixes(*names: str) -> list[dict[str, bool]]:
    """Returns every combination of False and True for these options."""
    choices = itertools.product((False, True), repeat=len(names))
    return [dict(zip(names, values, strict=True)) for values in choices]


def _hide_gpus_from_cpu_models(world: World, monkeypatch: pytest.MonkeyPatch) -> None:
    # Wherever there is a GPU, the hooks hand the gradient's device to torch.cuda.synchronize.
    if world.device.type != "cuda":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


class PowerSGDTests:
    """Tests of PowerSGD, whose callbacks start collectives and wait for them."""

    def test_ddp_powersgd_hook(self, world: World, monkeypatch: pytest.MonkeyPatch) -> None:
        """Gradients of low rank survive compression, under every mix of options."""
        _hide_gpus_from_cpu_models(world, monkeypatch)
        for options in _mixes("use_error_feedback", "warm_start", "batch_tensors_with_same_shape"):
            _train(world, powersgd.powerSGD_hook, 1, **options)

    def test_ddp_batched_powersgd_hook(self, world: World, monkeypatch: pytest.MonkeyPatch) -> None:
        """Gradients of low rank survive when the whole bucket is compressed as one matrix."""
        _hide_gpus_from_cpu_models(world, monkeypatch)
        for options in _mixes("use_error_feedback", "warm_start"):
            _train(world, powersgd.batched_powerSGD_hook, 0, **options)

    @pytest.mark.ranks(1)
    def test_ddp_powersgd_early_start_refused(self) -> None:
        """Error feedback and warm start refuse to start in the two steps before buckets settle."""
        for options in _mixes("use_error_feedback", "warm_start"):
            for start in (0, 1):
                if any(options.values()):
                    with pytest.raises(ValueError, match="start_powerSGD_iter"):
                        powersgd.PowerSGDState(None, start_powerSGD_iter=start, **options)
                else:
                    state = powersgd.PowerSGDState(None, start_powerSGD_iter=start, **options)
                    assert state.start_powerSGD_iter == start
