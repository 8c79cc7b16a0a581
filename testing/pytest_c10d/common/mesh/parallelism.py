"""Tests of torch's pipelines, tensor parallelism, FSDP, ZeRO and checkpoints on a backend."""

from typing import Any

import pytest
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ... import World
from .. import peers, training
from ..compare import assert_values
from ..training import Batch
from .layouts import from_groups, grid
from .sharding import gathered, needs_sharding

_MICROBATCHES = 4


def _twins(world: World, *hidden: int) -> tuple[Any, Any]:
    """Returns two equal models: one to distribute, and a twin to train in one process."""
    model = training.seeded(lambda: training.perceptron(*hidden), 0, world.device)
    twin = training.seeded(lambda: training.perceptron(*hidden), 0, world.device)
    return model, twin


def _line(world: World) -> DeviceMesh:
    """Returns a 1-D mesh of all the ranks."""
    return from_groups(world, grid(world.size), ("line",))


def _summed_error(output: Tensor, target: Tensor) -> Tensor:
    return (output - target).square().sum()


@pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")
class ParallelismTests:
    """Tests of the parts of torch that use a backend heavily, compared with one process."""

    @pytest.mark.ranks(2)
    @pytest.mark.c10d_needs("batch_isend_irecv", "send", "recv", "float32", "objects")
    @pytest.mark.c10d_needs("all_reduce")
    @pytest.mark.parametrize("schedule", ["GPipe", "1F1B", "Interleaved1F1B"])
    def test_pipeline_schedule(self, world: World, schedule: str) -> None:
        """Each stage ends a step with the gradients that the whole model has for the batch."""
        from torch.distributed import pipelining

        count = world.size * (2 if schedule.startswith("Interleaved") else 1)
        model, twin = _twins(world, *[13] * (count - 1))
        mine = range(world.rank, count, world.size)
        parts = [model[2 * number : 2 * number + 2] for number in mine]
        stages = [
            pipelining.PipelineStage(part, number, count, world.device)
            for part, number in zip(parts, mine, strict=True)
        ]
        make = getattr(pipelining, f"Schedule{schedule}")
        runner = make(
            stages if stages[1:] else stages[0], _MICROBATCHES, _summed_error, scale_grads=False
        )
        for step in range(2):
            batch = Batch(0, step, world.device)
            inputs = batch.random(12, training.WIDTH)
            target = batch.random(12, 3, salt=1)
            model.zero_grad()
            twin.zero_grad()
            # Only the first stage takes the inputs, and only the last stage takes the target.
            arguments = [inputs] if 0 in mine else []
            runner.step(*arguments, target=target if count - 1 in mine else None)
            _summed_error(twin(inputs), target).backward()
            got = {name: it for part in parts for name, it in training.gradients(part).items()}
            wanted = {name: training.gradients(twin)[name] for name in got}
            training.assert_tensors(world, got, wanted, f"{schedule}, step {step}: gradient")
        peers.meet(world, "end")

    @needs_sharding
    @pytest.mark.ranks(2)
    @pytest.mark.c10d_needs("scatter")
    @pytest.mark.c10d_needs("broadcast")
    def test_tensor_parallel(self, world: World) -> None:
        """Layers cut by columns and then by rows give the whole layers' gradients."""
        from torch.distributed.tensor import parallel

        model, twin = _twins(world, 6 * world.size)
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, _line(world), plan)
        for one in (model, twin):
            training.squared_error(one, Batch(0, 0, world.device)).backward()
        got = gathered(training.gradients(model))
        training.assert_tensors(world, got, training.gradients(twin), "tensor parallel: gradient")

    @needs_sharding
    @pytest.mark.ranks(3)
    @pytest.mark.c10d_needs("fsdp", "all_gather_single", "bfloat16")
    def test_fully_shard_mixed_precision(self, world: World) -> None:
        """FSDP with bfloat16 parameters and float32 reductions is right, up to rounding."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        model, twin = _twins(world)
        mesh = _line(world)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
        fully_shard(model, mesh=mesh, mp_policy=policy)
        batches = [Batch(rank, 0, world.device) for rank in range(world.size)]
        training.squared_error(model, batches[world.rank]).backward()
        training.mean_gradients(twin, training.squared_error, batches, world.size)
        got = gathered(training.gradients(model))
        wanted = training.gradients(twin)
        training.assert_tensors(world, got, wanted, "mixed precision: gradient", torch.bfloat16)

    @pytest.mark.ranks(3)
    @pytest.mark.c10d_needs("broadcast", "float32", "objects")
    def test_zero_redundancy_optimizer(self, world: World) -> None:
        """Each rank updates some parameters, and all ranks end with a plain optimizer's result."""
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model, twin = _twins(world)
        settings: dict[str, Any] = {"lr": 0.1, "momentum": 0.9}
        sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **settings)
        for one, optimizer in (
            (model, sharded),
            (twin, torch.optim.SGD(twin.parameters(), **settings)),
        ):
            for step in range(3):
                one.zero_grad()
                training.squared_error(one, Batch(0, step, world.device)).backward()
                optimizer.step()
        got = dict(model.named_parameters())
        wanted = dict(twin.named_parameters())
        training.assert_tensors(world, got, wanted, "ZeroRedundancyOptimizer: value")
        peers.meet(world, "end")

    @pytest.mark.ranks(3)
    @pytest.mark.c10d_needs("gather", "objects")
    @pytest.mark.c10d_needs("scatter")
    @pytest.mark.c10d_needs("broadcast")
    @pytest.mark.c10d_needs("all_gather")
    # torch 2.10 warns about its own use of TypedStorage.
    @pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
    def test_distributed_checkpoint(self, world: World) -> None:
        """A tensor that was saved as shards of rows can be loaded as shards of columns."""
        import torch.distributed.checkpoint as checkpoint
        from torch.distributed.tensor import DTensor, Shard

        if world.hosts > 1:
            pytest.skip("the ranks share no folder")
        mesh = _line(world)
        whole = Batch(0, 0, world.device).random(6, 9)
        rows = whole.chunk(world.size, 0)[world.rank]
        columns = whole.chunk(world.size, 1)[world.rank]
        saved = DTensor.from_local(rows, mesh, [Shard(0)], run_check=False)
        loaded = DTensor.from_local(columns * 0, mesh, [Shard(1)], run_check=False)
        checkpoint.save({"tensor": saved}, checkpoint_id=world.shared_dir)
        checkpoint.load({"tensor": loaded}, checkpoint_id=world.shared_dir)
        assert_values(loaded.to_local(), columns, "the checkpoint")
        peers.meet(world, "end")
