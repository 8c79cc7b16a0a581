"""What torchrun tells a process about itself, and which processes a test runs under."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import pytest

MARK = "TORCHELASTIC_RUN_ID"
VARIABLES = (
    *("TORCHELASTIC_", "ROLE_", "GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
)
"""How its variables' names begin. Ranks do not get them: a test's world is not the launch's."""


class Seat(NamedTuple):
    rank: int
    local_rank: int
    host: int
    host_size: int


@dataclass(frozen=True)
class Launch:
    seat: Seat
    size: int
    master_address: str

    @property
    def is_one_host(self) -> bool:
        return self.seat.host_size == self.size


def launch() -> Launch | None:
    """None unless all of torchrun's variables are there: shells and images keep stray ones."""
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "MASTER_PORT")
    texts = [os.environ.get(name, "") for name in names]
    address = os.environ.get("MASTER_ADDR")
    if MARK not in os.environ or not address or not all(map(str.isdecimal, texts)):
        return None
    *seat, size, _ = map(int, texts)
    return Launch(Seat(*seat), size, address) if seat[0] < size else None


def is_follower() -> bool:
    """Whether torchrun started this process as a rank other than 0."""
    found = launch()
    return found is not None and found.seat.rank != 0


@dataclass(frozen=True)
class Cluster:
    seats: tuple[Seat, ...]

    def seats_for(self, size: int) -> list[Seat]:
        """One from each host in turn, so that even two ranks cross the network; in launch order."""
        return sorted(sorted(self.seats, key=lambda seat: (seat.local_rank, seat.rank))[:size])

    def local_ranks(self, size: int) -> tuple[int, ...]:
        return tuple(seat.local_rank for seat in self.seats_for(size))

    def hosts(self, size: int) -> int:
        return len({seat.host for seat in self.seats_for(size)})


CLUSTER = pytest.StashKey[Cluster]()
