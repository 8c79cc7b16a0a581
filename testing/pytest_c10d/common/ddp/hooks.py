"""Tests of DDP's communication hooks."""

from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.futures import Future

from ... import World
from .. import training
from ..devices import skip_on_cpu
from .gradients import embedding, look_up
from .trainer import TINY_BUCKETS, Trainer


def _average(size: int, bucket: dist.GradBucket) -> Future[Tensor]:
    summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    mean: Future[Tensor] = summed.then(lambda done: done.value()[0] / size)
    return mean


def _train_with(world: World, hook: Any, precision: torch.dtype) -> None:
    """Trains with a hook, which is a function or names one of the hooks that are written in C++."""
    __tracebackhide__ = True
    for as_view in (False, True):
        trainer = Trainer(world, gradient_as_bucket_view=as_view, bucket_cap_mb=TINY_BUCKETS)
        trainer.precision = precision
        if callable(hook):
            trainer.ddp.register_comm_hook(None, hook)
        else:
            trainer.ddp._register_builtin_comm_hook(hook)
        trainer.train()


class HookTests:
    """Tests of communication hooks, which take the place of DDP's own all-reduce."""

    def test_ddp_hook_result_becomes_gradient(self, world: World) -> None:
        """The gradient is the value of the hook's future, after all its callbacks."""

        def hook(size: int, bucket: dist.GradBucket) -> Future[Tensor]:
            return (
                _average(size, bucket).then(lambda f: f.value() * 3).then(lambda f: f.value() + 1)
            )

        trainer = Trainer(world)
        trainer.ddp.register_comm_hook(world.size, hook)
        trainer.backward()
        batches = [trainer.batch(rank=rank) for rank in trainer.members]
        training.mean_gradients(trainer.twin, trainer.loss, batches, world.size)
        for gradient in training.gradients(trainer.twin).values():
            assert gradient is not None
            gradient.mul_(3).add_(1)
        trainer.check_gradients()

    @pytest.mark.ranks(3)
    def test_ddp_averaging_hook(self, world: World) -> None:
        """A hook that averages matches plain DDP, also with bucket views or a static graph."""
        for option in ("find_unused_parameters", "gradient_as_bucket_view", "static_graph"):
            for cap in (None, TINY_BUCKETS):
                options: dict[str, Any] = {option: True, "bucket_cap_mb": cap}
                trainer = Trainer(world, **options)
                trainer.ddp.register_comm_hook(world.size, _average)
                trainer.train()

    @pytest.mark.c10d_needs("all_reduce", "sparse")
    def test_ddp_hook_sparse(self, world: World) -> None:
        """A hook can reduce a bucket that holds a sparse gradient."""
        trainer = Trainer(world, embedding, look_up)
        trainer.ddp.register_comm_hook(world.size, _average)
        trainer.train()

    def test_ddp_allreduce_hook(self, world: World) -> None:
        """Training with torch's all-reduce hook matches training without a hook."""
        _train_with(world, default_hooks.allreduce_hook, torch.float32)

    @pytest.mark.c10d_needs("ddp_cpp_hooks", "all_reduce", "float16")
    def test_ddp_cpp_hooks(self, world: World) -> None:
        """The two hooks that are written in C++ do what their Python namesakes do."""
        _train_with(world, dist.BuiltinCommHookType.ALLREDUCE, torch.float32)
        _train_with(world, dist.BuiltinCommHookType.FP16_COMPRESS, torch.float16)

    @pytest.mark.c10d_needs("all_reduce", "float16")
    def test_ddp_float16_hooks(self, world: World) -> None:
        """torch's float16 hook and wrapper lose no more precision than rounding to float16 does."""
        for hook in (
            default_hooks.fp16_compress_hook,
            default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook),
        ):
            _train_with(world, hook, torch.float16)

    @pytest.mark.c10d_needs("all_reduce", "bfloat16")
    def test_ddp_bfloat16_hooks(self, world: World) -> None:
        """torch's bfloat16 hook and wrapper, which need a GPU, are right up to rounding."""
        skip_on_cpu(world)
        if not (dist.is_nccl_available() or dist.is_xccl_available()):
            pytest.skip("torch refuses these hooks unless it was built with NCCL or XCCL")
        for hook in (
            default_hooks.bf16_compress_hook,
            default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook),
        ):
            _train_with(world, hook, torch.bfloat16)

    def test_ddp_hook_signature_checked(self, world: World) -> None:
        """DDP refuses a hook that is not callable or is wrongly annotated, and logs the refusal."""

        def wrong_bucket(state: object, bucket: int) -> Future[Tensor]:
            raise NotImplementedError

        def wrong_result(state: object, bucket: dist.GradBucket) -> int:
            raise NotImplementedError

        ddp: Any = Trainer(world).ddp
        for hook, error, words in (
            ("text", TypeError, "must be callable"),
            (wrong_bucket, ValueError, "bucket annotation"),
            (wrong_result, ValueError, "return annotation"),
        ):
            with pytest.raises(error, match=words):
                ddp.register_comm_hook(None, hook)
            assert words in ddp._get_ddp_logging_data()["error"]

    def test_ddp_hook_must_return_future(self, world: World) -> None:
        """Backward raises when a hook returns anything but a future."""
        trainer = Trainer(world)
        trainer.ddp.register_comm_hook(None, lambda state, bucket: bucket.buffer())
        with pytest.raises(RuntimeError, match=r"must return a torch\.futures\.Future"):
            trainer.backward()

    def test_ddp_second_hook_refused(self, world: World) -> None:
        """A model refuses a second hook, and keeps its first hook."""
        trainer = Trainer(world)
        trainer.ddp.register_comm_hook(world.size, _average)
        with pytest.raises(RuntimeError, match="only be called once"):
            trainer.ddp.register_comm_hook(1, _average)
        trainer.train()
