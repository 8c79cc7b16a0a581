"""Sorts the processes that have made a default group into their worlds."""

import io
import json
from collections.abc import Collection

# These are imported by name, since a thread uses them while a test may have mocked `os`.
from os import listdir, unlink
from pathlib import Path

from ..protocol import watched
from ..protocol.rules import NCCL_RULES, Rule
from .members import Arrived
from .world import World


class Arrivals:
    """The worlds whose processes announce themselves in one folder.

    The nth time that a rank arrives in a store, it joins that store's nth world.
    """

    def __init__(self, folder: Path, rules: Collection[Rule], is_diagnosed: bool) -> None:
        self._folder = folder
        self._rules = frozenset(rules)
        self._is_diagnosed = is_diagnosed
        self._gathering: dict[tuple[str, int], list[dict[int, Arrived]]] = {}
        """The worlds that still lack a rank, by their store's token and their size."""
        self.worlds: list[World[Arrived]] = []
        self.processes: dict[int, Arrived] = {}

    def take(self) -> None:
        """Reads the arrivals since the last call, and adds each world that they complete."""
        paths = (self._folder / name for name in listdir(self._folder))
        arrivals = [(_take(path), path) for path in paths if path.suffix == watched.ARRIVAL]
        for arrival, path in sorted(arrivals):
            self.processes[arrival.pid] = member = Arrived(str(path.with_suffix("")), arrival)
            rivals = self._gathering.setdefault((arrival.token, arrival.size), [])
            by_rank = next((one for one in rivals if arrival.rank not in one), None)
            if by_rank is None:
                by_rank = {}
                rivals.append(by_rank)
            by_rank[arrival.rank] = member
            if len(by_rank) == arrival.size:
                rivals.remove(by_rank)
                members = [by_rank[rank] for rank in range(arrival.size)]
                has_nccl_rules = all(one.arrival.has_nccl_rules for one in members)
                rules = self._rules if has_nccl_rules else self._rules - NCCL_RULES
                self.worlds.append(World(members, rules, self._is_diagnosed))

    def has_worked_apart(self) -> bool:
        """Tells whether a process has made calls in a world that still lacks a rank.

        The records of such processes are skipped, so each call is counted only once.
        """
        gathering = (some for rivals in self._gathering.values() for some in rivals)
        return sum(one.skip_records() for some in gathering for one in some.values()) > 0

    def drop(self, world: World[Arrived]) -> None:
        """Forgets a world, and deletes its members' files."""
        self.worlds.remove(world)
        for one in world.members:
            one.discard()

    def drop_those_that_have_left(self) -> None:
        """Drops each world, complete or not, that all of its members have left."""
        for world in list(self.worlds):
            if all(one.has_left() for one in world.members):
                self.drop(world)
        for key in list(self._gathering):
            members = [one for some in self._gathering[key] for one in some.values()]
            if all(one.has_left() for one in members):
                del self._gathering[key]
                for one in members:
                    one.discard()
        self.processes = {pid: one for pid, one in self.processes.items() if one.is_alive()}


def _take(path: Path) -> watched.Arrival:
    """Reads an arrival from its file, and deletes the file."""
    with io.FileIO(path) as file:
        data = file.readall()
    unlink(path)
    return watched.Arrival(*json.loads(data))
