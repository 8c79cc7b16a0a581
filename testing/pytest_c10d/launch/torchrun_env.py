"""What torchrun tells a process about itself, and which processes a test runs under."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import pytest

from ..protocol.hosts import Position

MARK = "TORCHELASTIC_RUN_ID"
VARIABLES = (
    *("TORCHELASTIC_", "ROLE_", "GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
)
"""How torchrun's variables begin. Ranks do not inherit them, since their world is another."""
FOR_EACH_RANK = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", MARK),
)
"""Those whose values depend on the rank or on the launch."""


class TorchrunLaunch(NamedTuple):
    """One torchrun launch, as one of its processes sees it."""

    position: Position
    size: int
    master_address: str

    @property
    def is_one_host(self) -> bool:
        return self.position.host_size == self.size


def launch(env: Mapping[str, str] = os.environ) -> TorchrunLaunch | None:
    """None unless all of torchrun's variables are there: shells and images keep stray ones."""
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "MASTER_PORT")
    texts = [env.get(name, "") for name in names]
    address = env.get("MASTER_ADDR")
    if MARK not in env or not address or not all(map(str.isdecimal, texts)):
        return None
    *position, size, _ = map(int, texts)
    return TorchrunLaunch(Position(*position), size, address) if position[0] < size else None


def is_follower() -> bool:
    """Whether torchrun started this process as a rank other than 0."""
    found = launch()
    return found is not None and found.position.rank != 0


class Cluster(NamedTuple):
    """All the launched processes."""

    positions: tuple[Position, ...]

    def positions_for(self, size: int) -> list[Position]:
        """One from each host in turn, so that even two ranks cross the network; in launch order."""
        return sorted(
            sorted(self.positions, key=lambda position: (position.local_rank, position.rank))[:size]
        )

    def local_ranks(self, size: int) -> tuple[int, ...]:
        return tuple(position.local_rank for position in self.positions_for(size))

    def hosts(self, size: int) -> int:
        return len({position.host for position in self.positions_for(size)})


CLUSTER = pytest.StashKey[Cluster]()
