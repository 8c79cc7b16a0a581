"""The variables that torchrun gives a process, and the launched processes that a test uses."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import pytest

from ..protocol.hosts import Position

MARK = "TORCHELASTIC_RUN_ID"
VARIABLES = (
    "TORCHELASTIC_",
    "ROLE_",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
)
"""The prefixes of torchrun's variables, which ranks do not inherit: they form another world."""
FOR_EACH_RANK = (
    "RANK",
    "LOCAL_RANK",
    "GROUP_RANK",
    "ROLE_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_WORLD_SIZE",
    "ROLE_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    MARK,
)
"""The variables of torchrun whose values depend on the rank or on the launch."""


class TorchrunLaunch(NamedTuple):
    """One torchrun launch, as one of its processes sees it."""

    position: Position
    size: int
    master_address: str

    @property
    def is_one_host(self) -> bool:
        return self.position.host_size == self.size


def launch(env: Mapping[str, str] = os.environ) -> TorchrunLaunch | None:
    """Returns the torchrun launch that the variables describe, or None if they describe none.

    All of torchrun's variables must be there, because shells and images keep stray ones.
    """
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "MASTER_PORT")
    texts = [env.get(name, "") for name in names]
    address = env.get("MASTER_ADDR")
    if MARK not in env or not address or not all(map(str.isdecimal, texts)):
        return None
    *position, size, _ = map(int, texts)
    return TorchrunLaunch(Position(*position), size, address) if position[0] < size else None


def is_follower() -> bool:
    """Tells whether torchrun started this process as a rank other than 0."""
    found = launch()
    return found is not None and found.position.rank != 0


class Cluster(NamedTuple):
    """The positions of all the processes that torchrun has launched."""

    positions: tuple[Position, ...]

    def positions_for(self, size: int) -> list[Position]:
        """Returns the launched processes that a world of this size runs under, in launch order.

        They are picked from each host in turn, so that even two ranks cross the network.
        """
        return sorted(
            sorted(self.positions, key=lambda position: (position.local_rank, position.rank))[:size]
        )

    def local_ranks(self, size: int) -> tuple[int, ...]:
        """Returns the local rank of each launched process that a world of this size runs under."""
        return tuple(position.local_rank for position in self.positions_for(size))

    def hosts(self, size: int) -> int:
        """Returns the number of hosts that a world of this size spans."""
        return len({position.host for position in self.positions_for(size)})


CLUSTER = pytest.StashKey[Cluster]()
