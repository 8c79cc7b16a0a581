"""Notes of what the ranks have seen, which decide the plan of variations and describe a failure."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Kind = Literal["timeout", "thread", "held", "raised"]


@dataclass
class Notes:
    """The notes of all ranks, from all launches of one run of a test."""

    size: int = 0
    """The largest world size among the launches."""
    shortest_timeout: float = math.inf
    threads: dict[int, dict[str, None]] = field(default_factory=dict)
    """The names of the threads that made calls, by rank."""
    places: dict[str, str] = field(default_factory=dict)
    """The places at which the late rank was held, in order, each with its description."""
    raised: set[int] = field(default_factory=set)
    """The ranks of the last launch in which a call or a wait has raised."""

    def read(self, folder: Path, size: int) -> None:
        """Adds the notes that the ranks of one launch have written in `folder`."""
        self.size = max(self.size, size)
        self.raised = set()
        for rank in range(size):
            path = _path(folder, rank)
            # A rank that has begun its next phase may be in the middle of a line.
            lines = path.read_text("ascii").split("\n")[:-1] if path.exists() else ()
            for kind, value in map(json.loads, lines):
                self._add(rank, kind, value)

    def _add(self, rank: int, kind: Kind, value: Any) -> None:
        if kind == "timeout":
            self.shortest_timeout = min(self.shortest_timeout, value)
        elif kind == "thread":
            self.threads.setdefault(rank, {})[value] = None
        elif kind == "held":
            self.places.setdefault(*value)
        else:
            self.raised.add(rank)


class Writer:
    """The writer of one rank's notes. Each note is written at once, as the rank may be killed."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._file = _path(folder, rank).open("ab", buffering=0)
        self._written: set[object] = set()

    def note(self, kind: Kind, value: object = None) -> None:
        """Writes a note, unless the same note has been written before."""
        if (kind, value) not in self._written:
            self._written.add((kind, value))
            self._file.write(json.dumps([kind, value]).encode() + b"\n")

    def close(self) -> None:
        self._file.close()


def _path(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.notes"
