"""Makes a model's result for a sample depend neither on chance nor on the rest of its batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .records import Change

# In each of these functions, the dropout rate is the only float that is passed by position.
_WITH_DROPOUT = (
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
)
_RATES = ("p", "dropout", "dropout_p")
_MEANS = {"rand": 0.5, "rand_like": 0.5, "randn": 0.0, "randn_like": 0.0}


class Steady(TorchFunctionMode):
    """A torch function mode that turns dropout and batch statistics off.

    It also replaces common random draws by their means. That turns off dropout which is written by
    hand, such as stochastic depth.
    """

    def __init__(self, tell: Callable[[Change], None]) -> None:
        super().__init__()
        self._tell = tell

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if "dropout" in name or name in _WITH_DROPOUT:
            args = [self._no_rate(one) if type(one) is float else one for one in args]
            kwargs = {k: self._no_rate(v) if k in _RATES else v for k, v in kwargs.items()}
        elif func is torch.nn.functional.batch_norm and kwargs["training"]:
            self._note("batch norm")
            return func(*_with_statistics(*args), **kwargs | {"training": False})
        elif name in _MEANS:
            self._note("draws")
            zeros = torch.zeros_like if name.endswith("_like") else torch.zeros
            return zeros(*args, **_without_generator(kwargs)) + _MEANS[name]
        elif name in ("bernoulli", "bernoulli_"):
            self._note("draws")
            return _mean_of_bernoulli(name == "bernoulli_", *args, **_without_generator(kwargs))
        return func(*args, **kwargs)

    def _no_rate(self, rate: float) -> float:
        if rate:
            self._note("dropout")
        return 0.0

    def _note(self, change: Change) -> None:
        if not torch.compiler.is_compiling():
            self._tell(change)


def _with_statistics(
    batch: torch.Tensor, mean: torch.Tensor | None, variance: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Returns the batch with the running mean and variance to normalize it by.

    A BatchNorm that tracks no statistics gets 0 and 1, which other BatchNorms start with.
    """
    if mean is not None:
        return batch, mean, variance
    zeros = torch.zeros(batch.shape[1], dtype=batch.dtype, device=batch.device)
    return batch, zeros, zeros + 1


def _mean_of_bernoulli(is_in_place: bool, input: torch.Tensor, p: Any = None) -> torch.Tensor:
    if is_in_place:
        return input.copy_(torch.as_tensor(0.5 if p is None else p, dtype=torch.float64))
    return input.detach().clone() if p is None else torch.full_like(input, p)


def _without_generator(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "generator"}
