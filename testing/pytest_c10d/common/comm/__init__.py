"""Collectives."""

import time

import pytest
import torch
import torch.distributed as dist

from pytest_c10d import Backend, World


def _values(rank: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-(2**40), 2**40, (1031,), generator=generator)


@pytest.mark.ranks(2, 3)
class AbstractCommTest:
    backend: Backend | str | None = None

    def test_all_reduce(self, world: World) -> None:
        """Every rank ends up with the sum."""
        tensor = _values(world.rank).to(world.device)
        dist.all_reduce(tensor)
        assert tensor.tolist() == torch.stack([*map(_values, range(world.size))]).sum(0).tolist()

    def test_broadcast(self, world: World) -> None:
        """Every rank ends up with the source's values."""
        for source in range(world.size):
            tensor = _values(world.rank).to(world.device)
            dist.broadcast(tensor, source)
            assert tensor.tolist() == _values(source).tolist()

    def test_all_gather(self, world: World) -> None:
        """Slot i holds rank i's input."""
        tensor = _values(world.rank).to(world.device)
        slots = [torch.zeros_like(tensor) for _ in range(world.size)]
        dist.all_gather(slots, tensor)
        assert [s.tolist() for s in slots] == [_values(r).tolist() for r in range(world.size)]

    def test_barrier(self, world: World) -> None:
        """Nobody leaves before everybody has arrived."""
        for late in range(world.size):
            if world.rank == late:
                time.sleep(0.05)
                world.store.set(f"arrived/{late}", "")
            dist.barrier()
            assert world.store.check([f"arrived/{late}"])
