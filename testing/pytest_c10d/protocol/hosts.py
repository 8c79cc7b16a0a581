"""What the launched processes tell each other under torchrun."""

from typing import Any, Literal, NamedTuple

from .reports import Message

Action = Literal["welcome", "start", "invoke", "dismiss"]
"""The methods of a follower that the leader may call."""


class Position(NamedTuple):
    """The place of a process among those that torchrun has launched."""

    rank: int
    local_rank: int
    host: int
    host_size: int


class Hello(NamedTuple):
    """A follower's first message."""

    position: Position
    host_name: str
    folder: str = ""
    """The follower's temp folder."""


class Request(NamedTuple):
    """The leader's call of a follower's method.

    The follower counts as lost unless it answers in time.
    """

    id: int
    action: Action
    args: tuple[Any, ...]


class Answer(NamedTuple):
    """What came of the request with this id."""

    id: int
    value: Any


class Event(NamedTuple):
    """What a follower has heard from one of its ranks."""

    process: int
    event: Message
