"""What the controller and a fork server tell each other."""

from typing import NamedTuple


class Load(NamedTuple):
    """A server's first message: what to import besides torch and pytest, and from where."""

    packages: tuple[str, ...]
    sys_path: tuple[str, ...]
    seed: int
    is_traced: bool


class Ready(NamedTuple):
    """The server has imported what it was asked to."""

    hazard: str | None
    """Why forking it is unsafe, if it is."""


class Kill(NamedTuple):
    """Asks the server to end a rank. An `Invocation` asks it to fork one."""

    stem: str


class Reaped(NamedTuple):
    """A forked rank has ended."""

    stem: str
    status: int
