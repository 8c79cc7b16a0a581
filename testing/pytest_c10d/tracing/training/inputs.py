"""Notes the samples that a model trains on, at the moment when the model is called.

Every way of loading data ends in that call, and the call comes after any prefetching.
"""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch

from ..._compat import training_api
from . import contents
from .seen import Sample, Seen

_MOST_ROWS = 2**14
_ODD = numpy.uint64(0x9E3779B97F4A7C15)


class Inputs:
    """The samples and losses that have been seen since the last optimizer step."""

    def __init__(self) -> None:
        self._by_mode: dict[bool, Seen] = {}
        self._losses: list[str] = []
        self._generators: object = None
        """The state of the random generators at the first model call since the last backward pass.
        """
        self.has_drawn: bool | None = None
        """Whether a loss has depended on random numbers. It is None if no model call was seen."""

    def note_call(self, model: torch.nn.Module, arguments: object) -> None:
        """Notes the batch in the arguments, when the program itself calls a module to train it."""
        if not (torch.is_grad_enabled() and any(one.requires_grad for one in model.parameters())):
            return
        if training_api.is_only_inferring_shapes(sys._getframe()):
            return
        if self._generators is None and model.training:
            self._generators = _state_of_the_generators()
        with training_api.unobserved():
            tensors = list(filter(_is_data, _tensors_in(arguments)))
            batches = [_describe(one) for one in tensors if len(one) == len(tensors[0])]
        if batches:
            # Masks and labels tell samples apart less well than the input does.
            richest = max(batches, key=lambda batch: len(set(batch.samples)))
            self._by_mode[model.training] = self._by_mode.get(model.training, Seen()) + richest

    def note_backward(self, outputs: Iterable[Any]) -> None:
        """Notes the losses that a backward pass starts from, and if random numbers were drawn."""
        if self._generators is not None:
            self.has_drawn = self.has_drawn or self._generators != _state_of_the_generators()
            self._generators = None
        with training_api.unobserved():
            losses = (one for one in outputs if _is_plain(one) and one.numel() == 1)
            self._losses += (contents.digest(contents.bytes_of(one)) for one in losses)

    def take(self) -> Seen:
        """Returns what was seen since the last `take`, and forgets it.

        Calls in eval mode are left out if there were also calls in train mode.
        """
        seen = self._by_mode.get(True) or self._by_mode.get(False, Seen())
        seen = seen._replace(losses=tuple(self._losses))
        self._by_mode.clear()
        self._losses.clear()
        return seen


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        for part in parts:
            yield from _tensors_in(part)


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided
    return is_dense and training_api.has_own_memory(value)


def _is_data(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor is a batch, and not a module's output or a sequence's positions."""
    if not _is_plain(tensor) or tensor.requires_grad:
        return False
    if not (tensor.dim() and tensor.numel() and len(tensor) <= _MOST_ROWS):
        return False
    if tensor.dtype != torch.int64:
        return True
    return not tensor.flatten().equal(torch.arange(tensor.numel(), device=tensor.device))


def _describe(batch: torch.Tensor) -> Seen:
    data = contents.bytes_of(batch)
    places = batch.shape[1] if batch.dim() in (2, 3) else 1
    rows = data.reshape(len(batch), places, -1)
    mixed = data.view(f"u{min(batch.element_size(), 8)}").astype(numpy.uint64) * _ODD
    checksum = int((mixed ^ (mixed >> numpy.uint64(29))).sum())
    return Seen(tuple(map(_sample, rows)), batch[0].numel(), checksum)


def _sample(row: Any) -> Sample:
    """Returns the digests of a row: whole, and without what may be padding at either end.

    A sequence is padded to the longest of its batch, which differs with the number of ranks.
    """
    unlike_first = (row != row[0]).any(1).nonzero()[0]
    unlike_last = (row != row[-1]).any(1).nonzero()[0]
    forms = [row]
    if len(unlike_first):
        forms += [row[unlike_first[0] :], row[: unlike_last[-1] + 1]]
    return tuple(contents.digest(form)[:16] for form in forms)


def _state_of_the_generators() -> object:
    with training_api.unobserved():
        states = [torch.get_rng_state()]
        if torch.cuda.is_initialized():
            states.append(torch.cuda.get_rng_state())
        of_torch = [state.numpy().tobytes() for state in states]
    of_numpy = "numpy.random" in sys.modules and numpy.random.get_state()
    return of_torch, random.getstate(), of_numpy and (of_numpy[1].tobytes(), of_numpy[2])  # type: ignore[index]
