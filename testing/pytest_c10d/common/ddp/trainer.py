"""Trains a DistributedDataParallel model beside a plain twin that gets every rank's data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ... import World
from .. import training
from ..training import Batch, Loss

# This cap, in MiB, is smaller than any gradient. So each gradient has a bucket of its own, and
# many buckets are in flight at once.
TINY_BUCKETS = 1e-6


class Trainer:
    """A DDP model and its plain twin, which are trained in step and compared.

    `members` are the ranks that train together, by default all. `options` go to DDP.
    """

    def __init__(
        self,
        world: World,
        build: Callable[[], nn.Module] = training.perceptron,
        loss: Loss = training.squared_error,
        *,
        members: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        self.world = world
        self.members = members or range(world.size)
        self.loss = loss
        self.precision: torch.dtype | None = None
        self.steps = 0
        shown = options | ({"process_group": members} if members else {})
        self._label = ", ".join(f"{name}={value}" for name, value in shown.items())
        # Each rank starts from weights of its own, which DDP must replace with the first member's.
        self.twin = training.seeded(build, self.members[0], world.device)
        self.module = training.seeded(build, world.rank, world.device)
        self.ddp = DistributedDataParallel(self.module, **options)

    def batch(self, step: int | None = None, rank: int | None = None) -> Batch:
        """Returns a rank's batch for a step, by default this rank's for the current step."""
        rank = self.world.rank if rank is None else rank
        return Batch(rank, self.steps if step is None else step, self.world.device)

    def train(self, steps: int = 3) -> None:
        """Trains both models, and compares them after each step.

        The default is three steps, because DDP lays its buckets out anew in the second.
        """
        __tracebackhide__ = True
        for _ in range(steps):
            self.ddp.zero_grad()
            self.backward()
            self.finish_step()

    def backward(self, step: int | None = None) -> None:
        """Runs the DDP model's forward and backward passes on this rank's batch."""
        self.loss(self.ddp, self.batch(step)).backward()

    def finish_step(self, batches: Sequence[Batch] = (), divisor: int | None = None) -> None:
        """Checks the DDP model's gradients against the twin's, and applies them to both models.

        The twin's gradients come from `batches`, by default the batches of all the members.
        """
        __tracebackhide__ = True
        batches = batches or [self.batch(rank=rank) for rank in self.members]
        training.mean_gradients(self.twin, self.loss, batches, divisor or len(self.members))
        self.check_gradients()
        training.descend(self.twin)
        training.descend(self.module)
        self.check_parameters()
        self.steps += 1

    def check_gradients(self) -> None:
        __tracebackhide__ = True
        self._compare(training.gradients(self.module), training.gradients(self.twin), "gradient")

    def check_parameters(self) -> None:
        __tracebackhide__ = True
        got = dict(self.module.named_parameters())
        wanted = dict(self.twin.named_parameters())
        self._compare(got, wanted, "value")

    def _compare(
        self, got: Mapping[str, Tensor | None], wanted: Mapping[str, Tensor | None], what: str
    ) -> None:
        __tracebackhide__ = True
        subject = f"DDP({self._label}), step {self.steps}: {what}"
        training.assert_tensors(self.world, got, wanted, subject, self.precision)


class Weights(nn.Module):
    """A model of bare parameters, whose gradients are the tensors that `forward` is given."""

    def __init__(self, *templates: Tensor) -> None:
        super().__init__()
        self.weights = nn.ParameterList(map(torch.randn_like, templates))

    def forward(self, gradients: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.weights, gradients, strict=True)
        return torch.stack([(w * g.conj()).real.float().sum() for w, g in pairs]).sum()


def train_weights(world: World, templates: Sequence[Tensor], **options: Any) -> Trainer:
    """Returns a `Trainer` for parameters like the templates, with random numbers as gradients."""

    def loss(model: nn.Module, batch: Batch) -> Any:
        return model(
            [batch.random(*t.shape, dtype=t.dtype, salt=i) for i, t in enumerate(templates)]
        )

    return Trainer(world, lambda: Weights(*templates), loss, **options)
