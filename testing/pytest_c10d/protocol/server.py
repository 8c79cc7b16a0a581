"""What the controller and a fork server tell each other."""

from typing import NamedTuple


class Load(NamedTuple):
    """A fork server's first message: what to import besides torch and pytest, and from where."""

    packages: tuple[str, ...]
    sys_path: tuple[str, ...]
    seed: int
    is_traced: bool


class Ready(NamedTuple):
    """A fork server's answer, once it has imported what it was asked to."""

    hazard: str | None
    """Why forking the server is unsafe, or None if it is safe."""


class Kill(NamedTuple):
    """Asks the server to end a rank. An `Invocation` asks the server to fork a rank."""

    stem: str


class Reaped(NamedTuple):
    """A fork server's message that one of its ranks has ended."""

    stem: str
    status: int
