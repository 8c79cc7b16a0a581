"""What a test knows about the ranks it runs on."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from ...backends import machine
from ...backends.backend import Backend
from ...unpatched import Real, unpatched

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    import torch
    from torch.distributed import Store

    from ...protocol.reports import Departure


@dataclass(frozen=True, eq=False)
class World:
    """One rank's view of a test. The `world` fixture gives it; tests do not make one."""

    rank: int
    size: int
    device: torch.device
    backend: Backend
    hosts: int
    """How many machines the ranks are on: 1, except under torchrun."""
    _make_store: Callable[[], Store] = field(repr=False)
    _make_shared_dir: Callable[[], Path] = field(repr=False)
    _group_timeout: timedelta = field(repr=False)
    _depart: Callable[[Departure], None] | None = field(repr=False, default=None)
    _used_stores: list[Store] = field(default_factory=list, init=False, repr=False)

    @functools.cached_property
    def store(self) -> Store:
        """A store that this test's ranks share, and no other test."""
        return self._make_store()

    @functools.cached_property
    def shared_dir(self) -> Path:
        """A folder that this test's ranks on one host share. `tmp_path` is private to a rank."""
        return self._make_shared_dir()

    def init_group(self, *, store: Store | None = None, timeout: timedelta | None = None) -> None:
        """Make the default group as the backend's description says, for `init=False` tests.

        It can be repeated after `destroy_group`, if every rank does so.
        """
        import torch.distributed as dist

        store = self.store if store is None else store
        earlier = sum(used is store for used in self._used_stores)
        self._used_stores.append(store)
        if earlier:
            # torch would read the addresses that the last group left there.
            store = dist.PrefixStore(f"c10d-group-{earlier}", store)
        timeout = self._group_timeout if timeout is None else timeout
        if self.backend.init:
            self.backend.init(self, store, timeout)
            return
        dist.init_process_group(
            self.backend.backend_string,
            store=store,
            rank=self.rank,
            world_size=self.size,
            timeout=timeout,
            pg_options=self.backend.options() if self.backend.options else None,
            device_id=self.device if self._needs_device_id() else None,
        )

    def new_group(self, ranks: Sequence[int] | None = None, **arguments: Any) -> Any:
        """`torch.distributed.new_group`, with the backend's options or through its factory."""
        import torch.distributed as dist

        if self.backend.options and "pg_options" not in arguments:
            arguments["pg_options"] = self.backend.options()
        factory = self.backend.new_group or dist.new_group
        return factory(None if ranks is None else list(ranks), **arguments)

    def destroy_group(self) -> None:
        """Destroy the default group, if there is one, and all its subgroups."""
        dist = sys.modules["torch.distributed"]
        if not dist.is_initialized():
            return
        try:
            if self.backend.teardown:
                self.backend.teardown(self)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()

    def die(self) -> NoReturn:
        """End this rank at once, as SIGKILL does. The other ranks' results decide the test."""
        with unpatched():
            self._announce("died")
            psutil.Process().kill()
        Real.exit(1)

    def freeze(self) -> NoReturn:
        """Stop all of this rank's threads for good, with its connections open, as SIGSTOP does."""
        with unpatched():
            self._announce("froze")
            while True:
                psutil.Process().suspend()

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process is no rank, and has no controller to tell."""
        return vars(self) | {"_depart": None}

    def _needs_device_id(self) -> bool:
        """From torch 2.15 NCCL ignores `set_device`, and would take a GPU by the rank's number.

        Before that, giving one would turn the lazy communicators that users get into eager ones.
        """
        is_nccl = any(name.startswith("nccl") for name in self.backend.torch_backends)
        return is_nccl and self.device.type == "cuda" and machine.release() >= (2, 15)

    def _announce(self, how: Departure) -> None:
        if self._depart:
            self._depart(how)


_current: World | None = None


def current() -> World | None:
    """The world of the test that this process is running as a rank, if it is."""
    return _current


def set_current(world: World | None) -> None:
    global _current
    _current = world
