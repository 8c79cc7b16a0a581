"""Tests of DTensor and of hybrid sharded training."""

import itertools
from collections.abc import Sequence
from typing import Any

import pytest
import torch
from torch import Tensor

from ... import World
from .. import training
from ..compare import assert_values
from ..training import Batch
from .layouts import coordinate, from_groups, grid

_NAMES = ("replicate", "shard")


def needs_sharding(test: Any) -> Any:
    """Marks a test as needing the functional collectives that DTensor and FSDP use."""
    for operation in ("all_gather_single", "reduce_scatter_single", "all_reduce"):
        test = pytest.mark.c10d_needs("functional", operation, "float32")(test)
    return test


def _local_part(whole: Tensor, placements: Sequence[Any], layout: Tensor, world: World) -> Tensor:
    """Returns the part of `whole` that this rank should hold under these placements.

    That is the rank's piece from `torch.chunk`, or an empty tensor if there are too few pieces.
    """
    for placement, size, at in zip(
        placements, layout.shape, coordinate(world, layout), strict=True
    ):
        if placement.is_shard():
            pieces = whole.chunk(size, placement.dim)
            whole = pieces[at] if at < len(pieces) else whole.narrow(placement.dim, 0, 0)
    return whole


class ShardingTests:
    """Tests of tensors and models that are spread over a mesh."""

    @needs_sharding
    @pytest.mark.c10d_needs("scatter")
    @pytest.mark.c10d_needs("broadcast")
    @pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["1d", "2d"])
    def test_mesh_dtensor_redistribute(self, world: World, shape: tuple[int, ...]) -> None:
        """Rank 0's tensor is sharded unevenly, moved between placements, and gathered intact."""
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        layout = grid(*shape)
        mesh = from_groups(world, layout, _NAMES[: len(shape)])
        choices = list(itertools.product([Shard(0), Shard(1), Replicate()], repeat=len(shape)))
        # Five columns leave the last of four ranks with none.
        mine = Batch(world.rank, 0, world.device).random(7, 5)
        whole = Batch(0, 0, world.device).random(7, 5)
        for before, after in zip(choices, choices[1:] + choices[:1], strict=True):
            tensor = distribute_tensor(mine.clone(), mesh, before)
            wanted = _local_part(whole, before, layout, world)
            assert_values(tensor.to_local(), wanted, f"distribute_tensor to {before}")
            tensor = tensor.redistribute(mesh, after)
            wanted = _local_part(whole, after, layout, world)
            assert_values(tensor.to_local(), wanted, f"redistribute from {before} to {after}")
            assert_values(tensor.full_tensor(), whole, f"full_tensor from {after}")

    @needs_sharding
    def test_mesh_dtensor_partial(self, world: World) -> None:
        """Partial sums are reduced along the right dimension, to a shard or a replica."""
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        layout = grid(2, 2)
        mesh = from_groups(world, layout, _NAMES)
        terms = [Batch(rank, 0, world.device).random(7, 5) for rank in range(world.size)]
        total = torch.stack(terms).sum(0)
        for after in itertools.permutations([Shard(0), Shard(1), Replicate()], 2):
            tensor = DTensor.from_local(terms[world.rank], mesh, [Partial(), Partial()])
            got = {"sum": tensor.redistribute(mesh, after).to_local()}
            wanted = {"sum": _local_part(total, after, layout, world)}
            training.assert_tensors(world, got, wanted, f"redistribute to {after}: shard")

    @needs_sharding
    @pytest.mark.ranks(4, 6)
    @pytest.mark.c10d_needs("fsdp")
    def test_mesh_hybrid_sharded_training(self, world: World) -> None:
        """FSDP on existing replicate and shard groups matches training in one process."""
        from torch.distributed.fsdp import fully_shard

        mesh = from_groups(world, grid(2, world.size // 2), _NAMES)
        model = training.seeded(training.perceptron, 0, world.device)
        twin = training.seeded(training.perceptron, 0, world.device)
        layers = [child for child in model.children() if isinstance(child, torch.nn.Linear)]
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
        for step in range(3):
            batches = [Batch(rank, step, world.device) for rank in range(world.size)]
            model.zero_grad()
            training.squared_error(model, batches[world.rank]).backward()
            training.mean_gradients(twin, training.squared_error, batches, world.size)
            got = gathered(training.gradients(model))
            wanted = training.gradients(twin)
            training.assert_tensors(world, got, wanted, f"fully_shard, step {step}: gradient")
            training.descend(model)
            training.descend(twin)
        got = gathered(dict(model.named_parameters()))
        training.assert_tensors(world, got, dict(twin.named_parameters()), "fully_shard: value")


def gathered(shards: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the full tensor of each DTensor, by name."""
    return {name: shard.full_tensor() for name, shard in shards.items()}
