"""Tests of DDP with unused parameters, static graphs and unusual training loops."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import World
from .. import training
from ..training import WIDTH, Batch
from .trainer import TINY_BUCKETS, Trainer


class _Heads(nn.Module):
    """A model of independent layers. Each call uses only the layers that it names."""

    def __init__(self) -> None:
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 3) for _ in range(5))

    def forward(self, inputs: Tensor, used: list[int], pack: Callable[..., Any] = list) -> Any:
        return pack(self.heads[index](inputs) for index in used)


@dataclass
class _Record:
    """A model's output that is not a tensor."""

    value: Any


def _using(choose: Callable[[Batch], list[int]]) -> training.Loss:
    """Returns a loss that uses the layers that `choose` picks for each batch."""
    return lambda model, batch: batch.error(torch.cat(model(batch.inputs, choose(batch))))


class GraphTests:
    """Tests of models and training loops that are more than one pass through every parameter."""

    @pytest.mark.ranks(3)
    @pytest.mark.c10d_needs("all_reduce", "int32")
    def test_ddp_unused_parameters(self, world: World) -> None:
        """A parameter that any rank used has a gradient on every rank. An unused one keeps None."""
        loss = _using(lambda batch: [0, 1 + (batch.rank + batch.step) % 4])
        for as_view in (False, True):
            for cap in (None, TINY_BUCKETS):
                options: dict[str, Any] = {"gradient_as_bucket_view": as_view, "bucket_cap_mb": cap}
                Trainer(world, _Heads, loss, find_unused_parameters=True, **options).train(4)

    @pytest.mark.ranks(3)
    @pytest.mark.c10d_needs("all_reduce", "int32")
    def test_ddp_static_graph(self, world: World) -> None:
        """A static graph finds its unused parameters by itself, even if they differ by rank."""
        loss = _using(lambda batch: [0, 1 + batch.rank])
        for as_view in (False, True):
            Trainer(world, _Heads, loss, static_graph=True, gradient_as_bucket_view=as_view).train()

    @pytest.mark.parametrize("level", ["OFF", "INFO"])
    def test_ddp_parameter_used_outside_forward(
        self, world: World, level: str, request: pytest.FixtureRequest
    ) -> None:
        """A parameter can be used outside `forward`, unless DDP looks for unused parameters.

        In that case backward raises, and the error says which parameter it is.
        """
        request.addfinalizer(functools.partial(dist.set_debug_level, dist.get_debug_level()))
        dist.set_debug_level(getattr(dist.DebugLevel, level))

        def loss(model: Any, batch: Batch) -> Tensor:
            outputs = model(batch.inputs, [0, 1, 2, 3])
            outside = getattr(model, "module", model).heads[4]
            return batch.error(torch.cat([*outputs, outside(batch.inputs)]))

        Trainer(world, _Heads, loss).train()
        trainer = Trainer(world, _Heads, loss, find_unused_parameters=True)
        name = r" with name heads\.4\.(weight|bias)" if level == "INFO" else ".*"
        with pytest.raises(RuntimeError, match=rf"index [89]{name} has been marked as ready twice"):
            trainer.backward()

    def test_ddp_forward_without_backward(self, world: World) -> None:
        """Outputs that are thrown away do not disturb the steps that follow."""
        for find_unused in (False, True):
            trainer = Trainer(world, find_unused_parameters=find_unused)
            for _ in range(3):
                trainer.ddp(trainer.batch(step=99).inputs)
                trainer.train(1)

    def test_ddp_no_grad(self, world: World) -> None:
        """A forward without autograd gives the model's output and leaves gradients unset."""
        trainer = Trainer(world)
        with torch.no_grad():
            got = trainer.ddp(trainer.batch().inputs)
            wanted = trainer.twin(trainer.batch().inputs)
        assert not got.requires_grad
        training.assert_tensors(world, {"forward": got}, {"forward": wanted}, "DDP: output")
        trainer.check_gradients()
        trainer.train()

    def test_ddp_nested_outputs(self, world: World) -> None:
        """The search for used parameters looks inside tuples, lists, dicts and dataclasses."""

        def pack(outputs: Any) -> Any:
            first, second, third, fourth = outputs
            return {"tuple": (first, [second]), "record": _Record({"deep": third}), "bare": fourth}

        def loss(model: nn.Module, batch: Batch) -> Tensor:
            output = model(batch.inputs, [0, 1, 2, 3], pack)
            first, (second,) = output["tuple"]
            third = output["record"].value["deep"]
            return batch.error(torch.cat([first, second, third, output["bare"]]))

        Trainer(world, _Heads, loss, find_unused_parameters=True).train()

    def test_ddp_backward_per_output(self, world: World) -> None:
        """Independent outputs of one forward may be backpropagated one after another."""

        def errors(model: nn.Module, batch: Batch) -> list[Tensor]:
            return [batch.error(output) for output in model(batch.inputs, [0, 1, 2, 3, 4])]

        for cap in (None, TINY_BUCKETS):
            trainer = Trainer(
                world, _Heads, lambda *step: torch.stack(errors(*step)).sum(), bucket_cap_mb=cap
            )
            for _ in range(3):
                trainer.ddp.zero_grad()
                for error in errors(trainer.ddp, trainer.batch()):
                    error.backward()
                trainer.finish_step()
