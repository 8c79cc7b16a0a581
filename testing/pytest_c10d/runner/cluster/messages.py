"""What the leader and its followers tell each other, besides the ranks' own records."""

from dataclasses import dataclass
from typing import Any

from ...torchrun import Seat
from ..launch.base import Environment
from ..records import Exited, Order, Report


@dataclass(frozen=True)
class Hello:
    seat: Seat
    host_name: str


@dataclass(frozen=True)
class Welcome:
    run_id: str
    seed: int
    options: dict[str, Any]


@dataclass(frozen=True)
class WarmUp:
    env: Environment


@dataclass(frozen=True)
class Finish:
    seconds: float


@dataclass(frozen=True)
class Start:
    process: int
    env: Environment


@dataclass(frozen=True)
class Learn:
    env: Environment
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Command:
    process: int
    command: Order


@dataclass(frozen=True)
class Event:
    process: int
    event: Report | Exited


@dataclass(frozen=True)
class Ask:
    """Calls a method of a rank's process, or of something that it has. `Answer` comes back."""

    process: int
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    value: Any
