"""Keeps track of each tensor's place, which is where it would be: on the host, or on which GPU.

The place is noted on the tensor's storage, so that views share it. Some tensors are made where the
torch function mode cannot see them, such as gradients in C++. Their place is a guess, and a guess
is never held against the program.

A place has two `torch.device` objects: one for code that is told of CUDA, and one for torch's own
code. Each object is recognized by its identity. So `torch.zeros(3, device=x.device)` lands beside
`x`, also inside torch, where that device equals any other "cpu".
"""

import functools
from typing import Any

import torch

from . import callers, gpus

_NOTE = "_c10d_place"
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# These modules move tensors to the mesh's device by themselves. On pretend GPUs they are told that
# this device is the CPU.
_SHARDING = tuple(
    f"torch.distributed.{name}"
    for name in ("fsdp", "tensor", "utils", "_composable", "_state_dict_utils", "checkpoint")
)
# When these modules name the CPU, their caller has really asked for the CPU.
_FAITHFUL = ("torch.nn.modules", "torch._utils")
_by_device: dict[int, "Place"] = {}


class Place:
    """Where a tensor would be: on the host if `index` is None, and otherwise on that GPU.

    A place that is not sure is a guess. Places come from `at`, so equal places are one object.
    """

    def __init__(self, index: int | None, is_sure: bool) -> None:
        self.index = index
        self.is_sure = is_sure
        self.is_gpu = index is not None
        # An operation's result gets the place with the highest weight among its operands.
        self.weight = 2 + is_sure if self.is_gpu else 1 - is_sure
        self.for_torch = torch.device("cpu")
        self.device = torch.device("cpu" if index is None else f"cuda:{index}")
        _by_device[id(self.for_torch)] = _by_device[id(self.device)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return at, (self.index, self.is_sure)

    @property
    def as_a_guess(self) -> "Place":
        return at(self.index, False)


at = functools.cache(Place)
HOST = at(None, True)


class Lately:
    """What the process has done since its default group was made. Guesses are based on it."""

    gpu: Place | None = None
    """The GPU that the program has last named."""
    shards_on_gpus = False
    """Whether the program has asked for a mesh or for FSDP on GPUs."""


def gpu(device: Any = None) -> Place:
    """Returns the place of a GPU, by default the current one, and remembers it for guesses."""
    __tracebackhide__ = True
    Lately.gpu = place = at(gpus.index_of(device), True)
    return place


def behind(device: object) -> Place | None:
    """Returns the place that owns this very `torch.device` object, or None."""
    return _by_device.get(id(device))


def named_by(device: Any) -> Place | None:
    """Returns the place that a device argument means, or None for another type, such as "meta"."""
    __tracebackhide__ = True
    if place := behind(device):
        return place
    if gpus.is_named_by(device):
        return gpu(device)
    if torch.device(device).type != "cpu":
        return None
    if is_sharding():
        return at(gpus.current(), False)
    is_meant = callers.sees_cuda() or callers.module().startswith(_FAITHFUL)
    return HOST if is_meant else HOST.as_a_guess


def is_sharding() -> bool:
    """Tells whether the caller is a part of torch that would move its tensors to a GPU."""
    return Lately.shards_on_gpus and callers.module().startswith(_SHARDING)


def of(tensor: torch.Tensor) -> Place:
    """Returns the place that is noted for a tensor, or a guess if there is no note."""
    place: Place | None = vars(holder(tensor)).get(_NOTE)
    return place or _guess(tensor)


def put(tensor: torch.Tensor, place: Place) -> None:
    """Notes the place of a tensor and of all its views, replacing any earlier note."""
    vars(holder(tensor))[_NOTE] = place


def settle(result: object, place: Place) -> None:
    """Notes the place of an operation's new tensors. A view keeps the place that it has."""
    if isinstance(result, torch.Tensor):
        vars(holder(result)).setdefault(_NOTE, place)
    elif isinstance(result, (tuple, list)) and result and isinstance(result[0], torch.Tensor):
        for part in result:
            settle(part, place)


def of_storage(storage: torch.UntypedStorage) -> Place | None:
    return vars(storage).get(_NOTE)


def put_storage(storage: torch.UntypedStorage, place: Place) -> None:
    vars(storage)[_NOTE] = place


def holder(tensor: torch.Tensor) -> Any:
    """Returns the object that holds the note of a tensor's place, which is the tensor's storage.

    A tensor without a storage, such as a sparse one, holds the note itself.
    """
    try:
        if type(tensor) in _PLAIN:
            return tensor.untyped_storage()
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage()
    except RuntimeError:
        return tensor


def _guess(tensor: torch.Tensor) -> Place:
    with torch._C.DisableTorchFunction():
        is_computed = type(tensor) not in _PLAIN or tensor.grad_fn is not None
    is_in_backward = torch._C._current_graph_task_id() != -1
    if Lately.shards_on_gpus:
        return at(gpus.current(), False)
    if Lately.gpu and (is_computed or is_in_backward):
        return Lately.gpu.as_a_guess
    return HOST.as_a_guess
