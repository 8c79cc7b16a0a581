"""The `World`, which tells a test about the ranks that it runs on."""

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
    """One rank's view of the test that it runs: its number, its device, and what the ranks share.

    A test gets its `World` from the `world` fixture, or as `self.world` in a
    `MultiProcessTestCase`. Tests do not make one themselves.
    """

    rank: int
    """This rank's number, from 0 to `size - 1`."""
    size: int
    """The number of ranks that run the test."""
    device: torch.device
    """The `torch.device` on which this rank should make its tensors."""
    backend: Backend
    """The `Backend` that describes the backend under test."""
    hosts: int
    """The number of machines that the ranks are on. It is 1, except under torchrun."""
    _make_store: Callable[[], Store] = field(repr=False)
    _make_shared_dir: Callable[[], Path] = field(repr=False)
    _group_timeout: timedelta = field(repr=False)
    _depart: Callable[[Departure], None] | None = field(repr=False, default=None)
    _used_stores: list[Store] = field(default_factory=list, init=False, repr=False)

    @functools.cached_property
    def store(self) -> Store:
        """A `torch.distributed.Store` that this test's ranks share, and that no other test uses."""
        return self._make_store()

    @functools.cached_property
    def shared_dir(self) -> Path:
        """A folder that this test's ranks share, unlike `tmp_path`, which is private to a rank.

        Under torchrun, only the ranks on one host are sure to share it.
        """
        return self._make_shared_dir()

    def init_group(self, *, store: Store | None = None, timeout: timedelta | None = None) -> None:
        """Makes the default process group, as the `Backend` describes it.

        Most tests start with the group ready. Call this on every rank if the test has no group:
        under `ranks(init=False)`, or after `destroy_group()`.

        `store` is the store in which the ranks meet, and defaults to `world.store`. `timeout` is
        the group's timeout, and by default is longer than the test's deadline.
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
        """Makes a subgroup of `ranks`, or of all ranks, and returns it.

        This is `torch.distributed.new_group`, and takes the same keyword arguments. It adds the
        `Backend`'s options unless you give `pg_options`, and it calls the `Backend`'s own
        `new_group` if there is one.
        """
        import torch.distributed as dist

        if self.backend.options and "pg_options" not in arguments:
            arguments["pg_options"] = self.backend.options()
        factory = self.backend.new_group or dist.new_group
        return factory(None if ranks is None else list(ranks), **arguments)

    def destroy_group(self) -> None:
        """Destroys the default group, if there is one, and all its subgroups.

        The `Backend`'s `teardown` hook runs first. A test need not call this to clean up, since the
        runner does so after the test.
        """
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
        """Ends this rank at once, as SIGKILL does, to test how the other ranks cope.

        On gloo, the other ranks' calls with this rank raise at once, or on Windows at the group's
        timeout. Their results decide the test, which fails if no rank is left.

        This rank tears down no fixtures, and `run_ranks` returns `None` for it.
        """
        with unpatched():
            self._announce("died")
            psutil.Process().kill()
        Real.exit(1)

    def freeze(self) -> NoReturn:
        """Stops this rank for good, as SIGSTOP does, to test how the other ranks cope.

        All of its threads stop, and its connections stay open. On gloo, the other ranks' calls with
        this rank raise at the group's timeout. Their results decide the test. Waiting for a frozen
        rank counts as a deadlock only if no timeout ends the wait before the test's deadline.

        This rank is killed before teardown, so it tears down no fixtures, and `run_ranks` returns
        `None` for it.
        """
        with unpatched():
            self._announce("froze")
            while True:
                psutil.Process().suspend()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the link to the controller out of a pickle, since a copy is not a rank."""
        return vars(self) | {"_depart": None}

    def _needs_device_id(self) -> bool:
        """Tells whether `init_process_group` must be given this rank's device.

        From torch 2.15, NCCL ignores `set_device`, and would take a GPU by the rank's number.
        Before that, giving a device would turn the lazy communicators that users get into eager
        ones.
        """
        is_nccl = any(name.startswith("nccl") for name in self.backend.torch_backends)
        return is_nccl and self.device.type == "cuda" and machine.release() >= (2, 15)

    def _announce(self, how: Departure) -> None:
        if self._depart:
            self._depart(how)


_current: World | None = None


def current() -> World | None:
    """Returns the world of the test that this process runs as a rank, or None if there is none."""
    return _current


def set_current(world: World | None) -> None:
    global _current
    _current = world
