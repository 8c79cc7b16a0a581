"""Seeded models and data, and training in one process, which distributed training must match."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import World
from .compare import assert_values

WIDTH = 7
_LEARNING_RATE = 0.1


@dataclass(frozen=True)
class Batch:
    """The data that one rank trains on in one step. Any rank can compute any other rank's batch."""

    rank: int
    step: int
    device: torch.device

    def random(self, *shape: int, dtype: torch.dtype = torch.float32, salt: int = 0) -> Tensor:
        """Returns normal random numbers that depend only on the rank, the step and `salt`."""
        generator = torch.Generator().manual_seed((salt * 1000 + self.step) * 1000 + self.rank)
        return torch.randn(shape, dtype=dtype, generator=generator).to(self.device)

    @property
    def inputs(self) -> Tensor:
        return self.random(5, WIDTH)

    def error(self, output: Tensor) -> Tensor:
        """Returns the mean squared error of a model's output against this batch's target."""
        return (output - self.random(*output.shape, salt=1)).square().mean()


Loss = Callable[[nn.Module, Batch], Tensor]


def squared_error(model: nn.Module, batch: Batch) -> Tensor:
    return batch.error(model(batch.inputs))


def perceptron(*hidden: int) -> nn.Module:
    """Returns a small model with layers of odd sizes, so no gradient ends on a round boundary."""
    widths = [WIDTH, *(hidden or (13, 11))]
    layers = [(nn.Linear(a, b), nn.Tanh()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*(layer for pair in layers for layer in pair), nn.Linear(widths[-1], 3))


def seeded(build: Callable[[], nn.Module], seed: int, device: torch.device) -> nn.Module:
    """Builds a model from a seed, and leaves the CPU's global random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build().to(device)


def gradients(model: nn.Module) -> dict[str, Tensor | None]:
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def mean_gradients(model: nn.Module, loss: Loss, batches: Sequence[Batch], divisor: int) -> None:
    """Sets a model's gradients to the sum of its gradients for all the batches, over `divisor`."""
    model.zero_grad()
    for batch in batches:
        loss(model, batch).backward()
    for gradient in gradients(model).values():
        if gradient is not None:
            gradient /= divisor


def descend(model: nn.Module) -> None:
    """Takes one step of plain gradient descent."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.sub_(_LEARNING_RATE * parameter.grad)


def assert_tensors(
    world: World,
    got: Mapping[str, Tensor | None],
    wanted: Mapping[str, Tensor | None],
    what: str,
    precision: torch.dtype | None = None,
) -> None:
    """Asserts that the tensors in `got` match those of the same names in `wanted`.

    The tolerance allows for rounding to `precision`, or by default to each tensor's own dtype.
    """
    __tracebackhide__ = True
    assert list(got) == list(wanted)
    # All the tensors share one scale, because a gradient that cancels out is all rounding error.
    scale = max((float(t.detach().to_dense().abs().max()) for t in _present(wanted)), default=0.0)
    for name, expected in wanted.items():
        actual = got[name]
        subject = f"{what} of {name}"
        if actual is None or expected is None:
            if actual is expected:
                continue
            problem = "is None" if actual is None else "should be None, since no rank used it"
            raise AssertionError(f"{subject} on rank {world.rank} {problem}")
        dtype = precision or actual.dtype
        roundings = 4 if dtype.itemsize == 2 else 64
        error = roundings * torch.finfo(dtype).eps + world.backend.tolerance(dtype)
        assert_values(actual, expected, subject, rank=world.rank, atol=error * scale)


def _present(tensors: Mapping[str, Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors.values() if tensor is not None]
