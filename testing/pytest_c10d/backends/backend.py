"""A backend, described once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from . import capabilities
from .known_failure import KnownFailure

if TYPE_CHECKING:
    from datetime import timedelta

    from torch.distributed import Store


@dataclass(frozen=True, eq=False)
class Backend:
    """How to start a backend in a rank, and what to expect of it.

    Derive a variant with `dataclasses.replace`. docs/backends.md explains each field.
    """

    name: str
    """The label in test ids."""
    _: KW_ONLY
    backend: str | None = None
    """What `init_process_group` is given, such as "cpu:gloo,cuda:nccl". Defaults to `name`."""
    device: str = "cpu"
    device_index: Callable[[int], int] | None = None
    """Maps a rank to its device's index. By default each rank has a device of its own."""
    setup: Callable[[], object] | None = None
    """Runs once in each rank's process, after `env` is set and before any group is made."""
    env: Mapping[str, str] = field(default_factory=dict)
    options: Callable[[], Any] | None = None
    """Builds the `pg_options` of each group, in the rank."""
    init: Callable[[Any, Store, timedelta], object] | None = None
    """Given the `World`, makes the default group in place of `init_process_group`."""
    new_group: Callable[..., Any] | None = None
    """Makes a subgroup, in place of `torch.distributed.new_group` and with its arguments."""
    teardown: Callable[[Any], object] | None = None
    """Given the `World`, runs before the default group is destroyed."""
    world_sizes: Sequence[int] | None = None
    """The only world sizes that the backend can run. Tests of other sizes are skipped."""
    tolerances: Mapping[str, float] = field(default_factory=dict)
    """By dtype, the relative error its arithmetic may add to rounding: {"float32": 1e-3}."""
    unsupported: Collection[str] = ()
    """Capabilities that it lacks. "gather+complex64" rules out only that combination."""
    known_failures: Sequence[KnownFailure] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a Backend's name must be text, got {self.name!r}")
        for hook in ("device_index", "setup", "options", "init", "new_group", "teardown"):
            value = getattr(self, hook)
            self._check(value is None or callable(value), hook, "a function, not its result")
        is_device = isinstance(self.device, str) and self.device.isidentifier()
        self._check(is_device, "device", "a device type such as 'cpu' or 'cuda'")
        is_text = self.backend is None or (
            isinstance(self.backend, str) and all(self.torch_backends)
        )
        self._check(is_text, "backend", "text such as 'gloo' or 'cpu:gloo,cuda:nccl'")
        self._check(isinstance(self.unsupported, Iterable), "unsupported", "a list of names")
        self._check(is_environment(self.env), "env", "a mapping of text to text")
        entries = self.known_failures if isinstance(self.known_failures, (list, tuple)) else [None]
        are_known = all(isinstance(entry, KnownFailure) for entry in entries)
        self._check(are_known, "known_failures", "a list of KnownFailure")
        if (sizes := self.world_sizes) is not None:
            is_a_list = isinstance(sizes, (list, tuple, range, set, frozenset))
            are_sizes = is_a_list and all(map(is_world_size, sizes))
            self._check(are_sizes, "world_sizes", "a list of whole numbers from 1 up")
            object.__setattr__(self, "world_sizes", tuple(sizes))
        self._check(_are_tolerances(self.tolerances), "tolerances", "like {'float32': 1e-3}")
        tolerances = {capabilities.dtype(name): error for name, error in self.tolerances.items()}
        object.__setattr__(self, "tolerances", MappingProxyType(tolerances))
        object.__setattr__(self, "unsupported", capabilities.normalise(self.unsupported))
        object.__setattr__(self, "env", MappingProxyType(dict(self.env)))
        object.__setattr__(self, "known_failures", tuple(self.known_failures))

    def _check(self, holds: bool, attribute: str, wanted: str) -> None:
        if not holds:
            got = getattr(self, attribute)
            raise ValueError(f"Backend({self.name!r}): {attribute} must be {wanted}; got {got!r}")

    def supports(self, *names: object) -> bool:
        """Whether it can do all these at once: an operation, a dtype, a reduce op, features."""
        return capabilities.lacking(self.unsupported, names) is None

    def tolerance(self, dtype: object) -> float:
        """The relative error that it declares for a dtype, or 0."""
        return self.tolerances.get(capabilities.dtype(dtype), 0.0)

    def device_slots(self, size: int) -> tuple[int, ...]:
        """For each rank, which of the test's devices it uses."""
        return tuple(map(self.device_index or int, range(size)))

    @property
    def backend_string(self) -> str:
        return self.backend or self.name

    @property
    def torch_backends(self) -> tuple[str, ...]:
        """The torch backend names in the backend string: two for "cpu:gloo,cuda:nccl"."""
        parts = self.backend_string.lower().split(",")
        return tuple(part.rpartition(":")[2].strip() for part in parts)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Backend({self.name!r}, device={self.device!r})"


def is_world_size(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


def is_environment(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and isinstance(text, str) for name, text in value.items()
    )


def _are_tolerances(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(error, (int, float)) and 0 <= error < 1 for error in value.values()
    )
