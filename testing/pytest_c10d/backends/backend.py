"""The `Backend` class, which describes a backend to the runner and to the conformance suite."""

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

    from ..rank.group.world import World


@dataclass(frozen=True, eq=False)
class Backend:
    """A description of a backend: how to start it in a rank, and what to expect of it.

    Give it to the `ranks` marker as `backend=`, or set it as the `backend` of a test class. Every
    field but `name` is given by keyword, and an invalid value raises `ValueError`.

    ```python
    MINE = Backend("mine", setup=my_backend.register, unsupported=["gather", "all_reduce+int16"])
    ```

    pytest's own process imports the description too, so do the real work in `setup`, which runs
    only in ranks. A `Backend` is frozen: derive a variant with `dataclasses.replace`.
    """

    name: str
    """The backend's label in test ids, such as the `gloo` of `test_sum[gloo-2]`."""
    _: KW_ONLY
    backend: str | None = None
    """The string that `init_process_group` is given, such as `"cpu:gloo,cuda:nccl"`.

    The default is `name`.
    """
    device: str = "cpu"
    """The type of device that tensors are put on, such as `"cpu"` or `"cuda"`."""
    device_index: Callable[[int], int] | None = None
    """A function `device_index(rank)` that returns the index of a rank's device.

    By default the index is the rank, so each rank has a device of its own. A test that needs more
    devices than there are is skipped.
    """
    setup: Callable[[], object] | None = None
    """A function `setup()` that prepares a rank, usually by registering the backend with torch.

    It runs once in each rank's process, after `env` is set and before any group is made. The test's
    module has been imported by then.
    """
    env: Mapping[str, str] = field(default_factory=dict)
    """Environment variables that are set in each rank before `setup` runs."""
    options: Callable[[], Any] | None = None
    """A function `options()` that builds the `pg_options` of each group. It runs in the rank."""
    init: Callable[[World, Store, timedelta], object] | None = None
    """A function `init(world, store, timeout)` that makes the default group.

    By default `init_process_group` makes the group.
    """
    new_group: Callable[..., Any] | None = None
    """A function `new_group(ranks, **arguments)` that makes a subgroup.

    It takes the arguments of `torch.distributed.new_group`, which is the default.
    """
    teardown: Callable[[World], object] | None = None
    """A function `teardown(world)` that runs in each rank before the default group is destroyed."""
    world_sizes: Sequence[int] | None = None
    """The only world sizes that the backend can run. Tests of other sizes are skipped.

    By default the backend runs at every size.
    """
    tolerances: Mapping[str, float] = field(default_factory=dict)
    """The relative error that the backend's arithmetic may add to rounding, by dtype.

    An example is `{"float32": 1e-3}`. Calls that only move data must be exact regardless.
    """
    unsupported: Collection[str] = ()
    """The capabilities that the backend lacks: operations, dtypes, reduce ops and features.

    Names stand alone or are joined with `+`: `"gather"` rules out the operation, and
    `"gather+complex64"` only that combination. A misspelt name is an error that suggests the right
    one.

    An operation, dtype or reduce op that is listed here must raise when it is used. A test that
    only depends on something unsupported is skipped.
    """
    known_failures: Sequence[KnownFailure] = ()
    """The tests that the backend should pass and does not, each as a `KnownFailure`."""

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
        are_known = isinstance(self.known_failures, (list, tuple)) and all(
            isinstance(entry, KnownFailure) for entry in self.known_failures
        )
        self._check(are_known, "known_failures", "a list of KnownFailure")
        sizes = self.world_sizes
        if sizes is not None:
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
        """Tells whether the backend supports all of these capabilities together.

        Each name is an operation, a dtype, a reduce op or a feature, as in `supports("all_reduce",
        torch.int16)`. An unknown name raises `ValueError`.
        """
        return capabilities.lacking(self.unsupported, names) is None

    def tolerance(self, dtype: object) -> float:
        """Returns the relative error that `tolerances` allows for a dtype, or 0 if it has none."""
        return self.tolerances.get(capabilities.dtype(dtype), 0.0)

    def device_slots(self, size: int) -> tuple[int, ...]:
        """Returns the index of each rank's device, in a world of `size` ranks.

        The indices count among the devices that the test is given.
        """
        return tuple(map(self.device_index or int, range(size)))

    @property
    def backend_string(self) -> str:
        """The string that `init_process_group` is given: `backend`, or else `name`."""
        return self.backend or self.name

    @property
    def torch_backends(self) -> tuple[str, ...]:
        """The names of the torch backends in `backend_string`.

        For `"cpu:gloo,cuda:nccl"` they are `("gloo", "nccl")`.
        """
        parts = self.backend_string.lower().split(",")
        return tuple(part.rpartition(":")[2].strip() for part in parts)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Backend({self.name!r}, device={self.device!r})"


def is_world_size(value: object) -> bool:
    """Tells whether a value is a whole number from 1 up. A bool does not count."""
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


def is_environment(value: object) -> bool:
    """Tells whether a value is a mapping of strings to strings."""
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and isinstance(text, str) for name, text in value.items()
    )


def _are_tolerances(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(error, (int, float)) and 0 <= error < 1 for error in value.values()
    )
