"""Tests of DDP with activation checkpointing."""

import functools
from collections.abc import Callable
from typing import Any

import pytest
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ... import World
from ..training import WIDTH, Batch
from .trainer import Trainer

Segments = list[list[int]]
"""The indices of the layers that run, in order. Each inner list is one checkpoint."""

_ONCE: Segments = [[0], [1]]
_SHARED_IN_ONE: Segments = [[0, 1, 0, 1]]
_TWICE: Segments = [[0], [1], [0]]


class _Checkpointed(nn.Module):
    """A model whose layers run again in backward."""

    def __init__(self, reentrant: bool) -> None:
        super().__init__()
        self.reentrant = reentrant
        self.entry = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, inputs: Tensor, segments: Segments) -> Any:
        hidden = self.entry(inputs)
        for segment in segments:
            run = functools.partial(self._run, segment)
            hidden = checkpoint(run, hidden, use_reentrant=self.reentrant)
        return hidden

    def _run(self, segment: list[int], hidden: Tensor) -> Tensor:
        for index in segment:
            hidden = self.layers[index](hidden).tanh()
        return hidden


def _trainer(
    world: World, path: Segments | Callable[[Batch], Segments], reentrant: bool, **options: Any
) -> Trainer:
    def loss(model: nn.Module, batch: Batch) -> Tensor:
        return batch.error(model(batch.inputs, path(batch) if callable(path) else path))

    return Trainer(world, lambda: _Checkpointed(reentrant), loss, **options)


class CheckpointingTests:
    """Tests of activation checkpointing, which repeats parts of forward during backward."""

    @pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])
    def test_ddp_checkpoint(self, world: World, reentrant: bool) -> None:
        """Gradients are right when no parameter is in more than one checkpoint."""
        for path in (_ONCE, _SHARED_IN_ONE):
            for as_view in (False, True):
                _trainer(world, path, reentrant, gradient_as_bucket_view=as_view).train()

    def test_ddp_checkpoint_reentrant_static_graph(self, world: World) -> None:
        """With a static graph, reentrant checkpoints may repeat a layer or leave one out."""
        for path in (_TWICE, [[0]]):
            _trainer(world, path, reentrant=True, static_graph=True).train()

    @pytest.mark.parametrize("cause", ["layer_twice", "find_unused"])
    def test_ddp_checkpoint_reentrant_refused(self, world: World, cause: str) -> None:
        """Without a static graph, backward raises where a gradient would be reduced twice."""
        path = _TWICE if cause == "layer_twice" else _ONCE
        trainer = _trainer(world, path, True, find_unused_parameters=cause == "find_unused")
        with pytest.raises(RuntimeError, match="ready only once"):
            trainer.backward()

    def test_ddp_checkpoint_dynamic(self, world: World) -> None:
        """Non-reentrant checkpoints may repeat a layer, and differ by rank and step."""
        paths = [_TWICE, [[1]], _SHARED_IN_ONE, [[0], [0]], [[0]]]
        _trainer(world, _TWICE, reentrant=False).train()
        _trainer(
            world,
            lambda batch: paths[(batch.step + batch.rank) % len(paths)],
            reentrant=False,
            find_unused_parameters=True,
        ).train(len(paths))
