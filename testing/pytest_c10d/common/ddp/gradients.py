"""Tests of how DDP averages gradients."""

import hashlib
import inspect
import time
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from ... import World
from .. import training
from ..compare import as_bytes
from ..training import Batch
from .trainer import TINY_BUCKETS, Trainer, Weights, train_weights

_MIB = 2**20


class GradientTests:
    """Tests that every rank ends a backward pass with the mean of all ranks' gradients."""

    @pytest.mark.ranks(1, 2, 3, 4)
    def test_ddp_matches_single_process(self, world: World) -> None:
        """Training on shards matches training on the whole batch, with any size of bucket."""
        for as_view in (False, True):
            for cap in (None, TINY_BUCKETS):
                Trainer(world, gradient_as_bucket_view=as_view, bucket_cap_mb=cap).train(4)

    @pytest.mark.ranks(3)
    def test_ddp_large_buckets(self, world: World) -> None:
        """Several MiB of weights and gradients arrive whole, in buckets of odd lengths."""
        templates = [torch.empty(length) for length in (1_100_003, 1, 70_001, 262_147)]
        train_weights(world, templates, bucket_cap_mb=1).train(2)

    @pytest.mark.ranks(3)
    def test_ddp_late_rank(self, world: World) -> None:
        """Backward returns only when the slowest rank's gradients are in every bucket."""
        # One bucket is tried too, because short waits for many buckets can add up to the delay.
        for cap, late in ((None, 0), (None, 2), (TINY_BUCKETS, 1)):
            trainer = Trainer(world, bucket_cap_mb=cap)
            trainer.train(2)
            trainer.ddp.zero_grad()
            loss = trainer.loss(trainer.ddp, trainer.batch())
            if world.rank == late:
                time.sleep(0.2)
            loss.backward()
            trainer.finish_step()

    @pytest.mark.ranks(3)
    def test_ddp_replicas_stay_identical(self, world: World) -> None:
        """The weights stay the same on all ranks, bit for bit.

        DDP never syncs the weights again, so any difference would grow.
        """
        trainer = train_weights(world, [torch.empty(4099)])
        trainer.train()
        (weight,) = trainer.module.parameters()
        digest = hashlib.sha256(as_bytes(weight.detach().cpu()).numpy().tobytes()).hexdigest()
        world.store.set(f"weights/{world.rank}", digest)
        assert world.store.get("weights/0").decode() == digest, "the weights differ from rank 0's"

    @pytest.mark.ranks(4)
    @pytest.mark.c10d_needs("subgroups")
    def test_ddp_in_subgroups(self, world: World) -> None:
        """A model starts from its group's first rank, and averages over that group alone."""
        for teams in ([[0, 2], [1, 3]], [[0], [1, 2, 3]]):
            for members, group in [(team, world.new_group(team)) for team in teams]:
                if world.rank in members:
                    Trainer(world, members=members, process_group=group).train()

    def test_ddp_two_models(self, world: World) -> None:
        """Two models that share a group and a backward pass each get their own gradients."""
        trainers = [train_weights(world, [torch.empty(31)] * count) for count in (2, 3)]
        for _ in range(3):
            for trainer in trainers:
                trainer.ddp.zero_grad()
            torch.stack([t.loss(t.ddp, t.batch()) for t in trainers]).sum().backward()
            for trainer in trainers:
                trainer.finish_step()

    @pytest.mark.ranks(3)
    def test_ddp_no_sync_accumulates(self, world: World) -> None:
        """Under `no_sync` gradients stay local, and the next backward outside it folds them in."""
        for as_view in (False, True):
            trainer = Trainer(world, gradient_as_bucket_view=as_view)
            for first in (0, 3, 6):
                steps = range(first, first + 3)
                trainer.ddp.zero_grad()
                with trainer.ddp.no_sync():
                    trainer.backward(steps[0])
                    trainer.backward(steps[1])
                mine = [trainer.batch(step) for step in steps[:2]]
                training.mean_gradients(trainer.twin, trainer.loss, mine, 1)
                trainer.check_gradients()
                trainer.backward(steps[2])
                trainer.finish_step([trainer.batch(s, r) for s in steps for r in trainer.members])

    def test_ddp_shared_weights(self, world: World) -> None:
        """A parameter used twice gets both contributions, however gradients are cleared."""

        def tied() -> nn.Module:
            layer = nn.Linear(training.WIDTH, training.WIDTH)
            return nn.Sequential(layer, nn.Tanh(), layer)

        for as_view in (False, True):
            trainer = Trainer(world, tied, gradient_as_bucket_view=as_view)
            for to_none in (True, False, False, True, False):
                trainer.ddp.zero_grad(set_to_none=to_none)
                trainer.backward()
                trainer.finish_step()

    @pytest.mark.ranks(3)
    @pytest.mark.c10d_needs("all_reduce", "sparse")
    def test_ddp_sparse_gradients(self, world: World) -> None:
        """An embedding's sparse gradients are averaged, with repeated and unequal rows."""
        for as_view in (False, True):
            Trainer(world, embedding, look_up, gradient_as_bucket_view=as_view).train()

    @pytest.mark.c10d_needs("all_reduce", "float16")
    def test_ddp_float16_stays_finite(self, world: World) -> None:
        """Gradients are divided before they are summed, so a mean that fits does not overflow."""
        large = [torch.linspace(40_000, 60_000 - 999 * rank, 9) for rank in range(world.size)]
        model = Weights(torch.empty(9, dtype=torch.float16)).to(world.device)
        ddp = DistributedDataParallel(model)
        ddp([large[world.rank].to(world.device)]).backward()
        wanted = {"weights.0": torch.stack(large).mean(0)}
        training.assert_tensors(world, training.gradients(model), wanted, "DDP: gradient")

    @pytest.mark.c10d_needs("all_reduce", "complex64")
    def test_ddp_complex_gradients(self, world: World) -> None:
        """Both parts of a complex gradient are averaged, also beside real parameters."""
        real = torch.empty(5)
        complex_ = torch.empty(3, 5, dtype=torch.complex64)
        for templates in ([complex_, complex_], [real, complex_, real]):
            train_weights(world, templates).train()

    def test_ddp_gradient_layouts(self, world: World) -> None:
        """A gradient has its parameter's strides and dtype, in models that mix both."""
        dtypes = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
        templates = [
            torch.empty(2, 3, 4, 5, dtype=dtype, memory_format=layout)
            for dtype in dtypes
            if all(world.backend.supports(call, dtype) for call in ("all_reduce", "broadcast"))
            for layout in (torch.contiguous_format, torch.channels_last)
        ]
        for as_view in (False, True):
            for cap in (None, TINY_BUCKETS):
                options = {"gradient_as_bucket_view": as_view, "bucket_cap_mb": cap}
                trainer = train_weights(world, templates, **options)
                trainer.train()
                got = [(g.dtype, g.stride()) for g in _all_gradients(trainer.module)]
                assert got == [(t.dtype, t.stride()) for t in templates], options

    def test_ddp_bucket_cap(self, world: World) -> None:
        """`bucket_cap_mb` is in MiB. By default the first bucket has 1 MiB and the others 25."""
        assert _bucket_sizes_in_mib(world) == [1, 2]
        assert _bucket_sizes_in_mib(world, bucket_cap_mb=1.5) == [1.5, 1.5]

    def test_ddp_bucket_cap_list(self, world: World) -> None:
        """`bucket_cap_mb_list` gives each bucket a cap of its own, in MiB."""
        if "bucket_cap_mb_list" not in inspect.signature(DistributedDataParallel).parameters:
            pytest.skip("this torch has no bucket_cap_mb_list")
        assert _bucket_sizes_in_mib(world, bucket_cap_mb_list=[0.5, 1.5, 1]) == [0.5, 1.5, 1]


def embedding() -> nn.Module:
    """Returns a model that starts with an embedding whose gradient is sparse."""
    return nn.Sequential(nn.Embedding(11, training.WIDTH, sparse=True), training.perceptron())


def look_up(model: nn.Module, batch: Batch) -> Tensor:
    """Returns the loss of an `embedding` model, which looks up more rows on higher ranks."""
    rows = (batch.random(4 + 3 * batch.rank).abs() * 100).long() % 11
    return batch.error(model(rows))


def _all_gradients(model: nn.Module) -> list[Tensor]:
    return [gradient for gradient in training.gradients(model).values() if gradient is not None]


def _bucket_sizes_in_mib(world: World, **options: Any) -> list[float]:
    """Returns the bucket sizes for six half-MiB gradients, once DDP has seen their order."""
    sizes: list[float] = []

    def record(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        sizes.append(bucket.buffer().nbytes / _MIB)
        return allreduce_hook(state, bucket)

    trainer = train_weights(world, [torch.empty(_MIB // 8)] * 6, **options)
    trainer.ddp.register_comm_hook(None, record)
    trainer.train(1)
    sizes.clear()
    trainer.train(1)
    return sizes
