"""Tests of DDP's `join`."""

import pytest
from torch import nn

from ... import World
from .. import training
from .trainer import TINY_BUCKETS, Trainer

# These are the steps that each rank has data for. Rank 0 runs out first, and the rank that finishes
# last is not the last rank.
_STEPS = (1, 5, 3)


def _with_buffers() -> nn.Module:
    return nn.Sequential(nn.BatchNorm1d(training.WIDTH), training.perceptron())


class JoinTests:
    """Tests of training in which the ranks have unequal amounts of data."""

    @pytest.mark.ranks(len(_STEPS))
    @pytest.mark.c10d_needs("all_reduce", "MAX", "int64")
    @pytest.mark.parametrize("divide_by", ["all_ranks", "active_ranks"])
    def test_ddp_join(self, world: World, divide_by: str) -> None:
        """A rank that is out of data adds no gradients, and ends with the last finisher's model."""
        for find_unused in (False, True):
            trainer = Trainer(
                world, _with_buffers, bucket_cap_mb=TINY_BUCKETS, find_unused_parameters=find_unused
            )
            with trainer.ddp.join(divide_by_initial_world_size=divide_by == "all_ranks"):
                for step in range(max(_STEPS)):
                    active = [rank for rank, steps in enumerate(_STEPS) if step < steps]
                    batches = [trainer.batch(step, rank) for rank in active]
                    divisor = world.size if divide_by == "all_ranks" else len(active)
                    if world.rank in active:
                        trainer.ddp.zero_grad()
                        trainer.backward()
                        trainer.finish_step(batches, divisor)
                    else:
                        training.mean_gradients(trainer.twin, trainer.loss, batches, divisor)
                        training.descend(trainer.twin)
            trainer.check_parameters()

    @pytest.mark.ranks(len(_STEPS))
    def test_ddp_join_throws_on_early_termination(self, world: World) -> None:
        """With `throw_on_early_termination`, every rank raises once any rank is out of data."""
        trainer = Trainer(world)
        with (
            pytest.raises(RuntimeError, match="exhausted"),
            trainer.ddp.join(throw_on_early_termination=True),
        ):
            trainer.train(_STEPS[world.rank])
        assert trainer.steps == min(_STEPS)
