"""What the launched processes tell each other under torchrun."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .reports import Message

Action = Literal[
    "welcome", "warm_up", "start", "stand_by", "preload", "order", "invoke", "finish", "dismiss"
]
"""The methods of a follower that the leader may call."""


class Position(NamedTuple):
    """Where a launched process is among the others."""

    rank: int
    local_rank: int
    host: int
    host_size: int


@dataclass(frozen=True)
class Hello:
    """A follower's first message."""

    position: Position
    host_name: str
    folder: str = ""
    """Its temp folder."""


@dataclass(frozen=True)
class Request:
    """From the leader, which takes the follower for lost unless it is answered in time."""

    id: int
    action: Action
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Answer:
    """What came of the request with this id."""

    id: int
    value: Any


@dataclass(frozen=True)
class Event:
    """What a follower has heard from one of its ranks."""

    process: int
    event: Message
