"""Each pretend GPU's random generator, which is separate from the host's, as a real one is."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import callers, errors, gpus, places

_BUNDLED = "_c10d_gpu_states"
_Real = torch.Generator
_defaults: dict[int, torch.Generator] = {}
_first_seed: list[int] = []


class OnAGpu(_Real):
    """The generator that `torch.Generator(device="cuda")` returns."""

    place: places.Place

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.place.device if callers.sees_cuda() else self.place.for_torch


def make(device: Any = "cpu") -> torch.Generator:
    """Returns a new generator for a device, as `torch.Generator` does."""
    __tracebackhide__ = True
    if not gpus.is_named_by(device):
        return _Real(device)
    generator = OnAGpu()
    generator.place = places.gpu(device)
    return generator


def default(device: Any = None) -> torch.Generator:
    """Returns a GPU's default generator, which is made and seeded at its first use."""
    __tracebackhide__ = True
    index = gpus.index_of(device)
    if index not in _defaults:
        [seed] = _first_seed or [torch.initial_seed()]
        _defaults[index] = make(index).manual_seed(seed)
    return _defaults[index]


def seed_all(seed: int) -> None:
    """Seeds every GPU. As in CUDA, seeding does not count as the first use of a GPU."""
    _first_seed[:] = [int(seed)]
    for generator in _defaults.values():
        generator.manual_seed(int(seed))


def seed_current(seed: int) -> None:
    """Seeds the current GPU, or every GPU if none has been used yet."""
    if gpus.is_initialized():
        default().manual_seed(int(seed))
    else:
        seed_all(seed)


@contextlib.contextmanager
def drawing_on(index: int, tensor: Any) -> Iterator[None]:
    """Lends a GPU's random state to the CPU's generator, which is the one that kernels read."""
    host = torch.default_generator
    own = default(index)
    saved = host.get_state()
    if hasattr(tensor, "device_mesh"):
        # With equal seeds, a DTensor's shards get different numbers, and its replicas the same.
        coordinates = zip(
            tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False
        )
        shard = tuple(at for placement, at in coordinates if not placement.is_replicate())
        seed = int(torch.randint(2**62, (), generator=own, device="cpu"))
        own = _Real().manual_seed(hash((seed, shard)))
    host.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(host.get_state())
        host.set_state(saved)


def getting_all_states(get_state: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Wraps `get_rng_state`, so that the state which torch's own code gets carries the GPUs' too.

    torch knows of no GPU, and must still repeat the dropout masks of a checkpointed block.
    """

    @functools.wraps(get_state)
    def get() -> torch.Tensor:
        state: torch.Tensor = get_state()
        if gpus.is_initialized() and not callers.sees_cuda():
            every = range(len(gpus.visible()))
            setattr(state, _BUNDLED, [default(index).get_state() for index in every])
        return state

    return get


def setting_all_states(set_state: Callable[[torch.Tensor], None]) -> Callable[[torch.Tensor], None]:
    """Wraps `set_rng_state`, so that it also restores the GPUs' states that a state carries."""

    @functools.wraps(set_state)
    def restore(new_state: torch.Tensor) -> None:
        __tracebackhide__ = True
        set_state(on_the_host(new_state))
        for index, state in enumerate(getattr(new_state, _BUNDLED, ())):
            default(index).set_state(state)

    return restore


def on_the_host(state: torch.Tensor) -> torch.Tensor:
    """Returns a random state, or raises as CUDA does if `map_location` has put it on a GPU."""
    __tracebackhide__ = True
    place = places.of(state)
    if place.is_gpu and place.is_sure:
        text = f"RNG state must be a torch.ByteTensor, and this one is on {place.device}"
        raise errors.as_on_gpus(text, TypeError)
    return state
