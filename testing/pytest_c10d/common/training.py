"""Seeded models and data, and the single process that distributed training must agree with."""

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
    """What one rank trains on in one step. Any rank can work out any other's."""

    rank: int
    step: int
    device: torch.device

    def random(self, *shape: int, dtype: torch.dtype = torch.float32, salt: int = 0) -> Tensor:
        generator = torch.Generator().manual_seed((salt * 1000 + self.step) * 1000 + self.rank)
        return torch.randn(shape, dtype=dtype, generator=generator).to(self.device)

    @property
    def inputs(self) -> Tensor:
        return self.random(5, WIDTH)

    def error(self, output: Tensor) -> Tensor:
        return (output - self.random(*output.shape, salt=1)).square().mean()


Loss = Callable[[nn.Module, Batch], Tensor]


def squared_error(model: nn.Module, batch: Batch) -> Tensor:
    return batch.error(model(batch.inputs))


def perceptron(*hidden: int) -> nn.Module:
    """Layers of odd sizes, so that no gradient ends on a round boundary."""
    widths = [WIDTH, *(hidden or (13, 11))]
    layers = [(nn.Linear(a, b), nn.Tanh()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*(layer for pair in layers for layer in pair), nn.Linear(widths[-1], 3))


def seeded(build: Callable[[], nn.Module], seed: int, device: torch.device) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build().to(device)


def gradients(model: nn.Module) -> dict[str, Tensor | None]:
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def mean_gradients(model: nn.Module, loss: Loss, batches: Sequence[Batch], divisor: int) -> None:
    """Set the gradients to those of all the batches' losses, summed and divided."""
    model.zero_grad()
    for batch in batches:
        loss(model, batch).backward()
    for gradient in gradients(model).values():
        if gradient is not None:
            gradient /= divisor


def descend(model: nn.Module) -> None:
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
    """Compare by name, allowing for rounding to each tensor's dtype, or else to `precision`."""
    __tracebackhide__ = True
    assert list(got) == list(wanted)
    # One scale for all, because a gradient that cancels to nothing is all rounding error.
    scale = max((float(t.detach().to_dense().abs().max()) for t in _set(wanted)), default=0.0)
    for name, expected in wanted.items():
        actual, subject = got[name], f"{what} of {name}"
        if actual is None or expected is None:
            if actual is expected:
                continue
            problem = "is None" if actual is None else "should be None, since no rank used it"
            raise AssertionError(f"{subject} on rank {world.rank} {problem}")
        dtype = precision or actual.dtype
        roundings = 4 if dtype.itemsize == 2 else 64
        error = roundings * torch.finfo(dtype).eps + world.backend.tolerance(dtype)
        assert_values(actual, expected, subject, rank=world.rank, atol=error * scale)


def _set(tensors: Mapping[str, Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors.values() if tensor is not None]
