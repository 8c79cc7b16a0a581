"""How the processes that torchrun has launched find each other, and keep everybody else out.

The processes send each other pickles, and anyone who reaches torchrun's store can read and write
that store. So on one host the processes meet at a Unix socket in a private folder. On several hosts
they prove that they know a secret from the environment.
"""

import contextlib
import os
import secrets
import shutil
import socket
import stat
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import AuthenticationError, connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import StartError
from ..torchrun_env import TorchrunLaunch
from ..workspace import SHORT_TEMP
from .link import LOOPBACK, Link

if TYPE_CHECKING:
    from torch.distributed import Store

SECRET = "PYTEST_C10D_SECRET"
HANDSHAKE_SECONDS = 10.0
_SHORTEST_SECRET = 16
_PLACE_KEY = "pytest-c10d/leader"
_ADDRESS_KEY = "pytest-c10d/other-host"
_HANDSHAKE_ERRORS = (AuthenticationError, AssertionError, EOFError, OSError)


def check_secret(launch: TorchrunLaunch) -> None:
    """Raises `StartError` if the launch needs a secret, and the secret is missing or too short."""
    if not _is_private(launch) and len(os.environ.get(SECRET, "")) < _SHORTEST_SECRET:
        raise StartError(
            f"the launched processes send each other pickles over the network, so they need a "
            f"secret. Set {SECRET} to the same random text on every host, of at least "
            f'{_SHORTEST_SECRET} characters. This makes one: python -c "import secrets; '
            'print(secrets.token_hex())"'
        )


def accept(launch: TorchrunLaunch, seconds: float) -> Iterator[Link]:
    """Yields the leader's link to each follower, as that follower connects."""
    deadline = time.monotonic() + seconds
    # The store is held to the end, because this process serves it if torchrun does not.
    store = _rendezvous(launch, seconds)
    with _open(launch, store) as (server, place):
        store.set(_PLACE_KEY, place)
        awaited = launch.size - 1
        while awaited:
            server.settimeout(max(deadline - time.monotonic(), 0.001))
            with server.accept()[0] as visitor:
                try:
                    link = _shake_hands(visitor, place, HANDSHAKE_SECONDS, is_leader=True)
                except _HANDSHAKE_ERRORS:
                    continue
            awaited -= 1
            yield link


def connect(launch: TorchrunLaunch, seconds: float) -> Link:
    """Returns a follower's link to the leader, whose address is read from torchrun's store."""
    store = _rendezvous(launch, seconds)
    if launch.position.host and not launch.position.local_rank:
        store.compare_set(_ADDRESS_KEY, "", _own_address_towards(launch.master_address))
    place = store.get(_PLACE_KEY).decode()
    if _is_private(launch):
        folder = _private_folder(place)
        _check_is_ours(folder)
        opened = socket.socket(socket.AF_UNIX)
        opened.connect(str(folder / "socket"))
    else:
        address, port, _ = place.split()
        opened = socket.create_connection((address, int(port)), seconds)
    with opened:
        try:
            return _shake_hands(opened, place, seconds, is_leader=False)
        except AuthenticationError:
            raise StartError(f"{SECRET} differs between this host and that of rank 0") from None


def listen(address: str) -> socket.socket:
    """Returns a socket that listens on a free port of this address."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=1024)


@contextlib.contextmanager
def _open(launch: TorchrunLaunch, store: "Store") -> Iterator[tuple[socket.socket, str]]:
    """Yields the socket that the leader accepts on, and the text that leads a follower to it."""
    token = secrets.token_hex(8)
    if not _is_private(launch):
        peer = LOOPBACK if launch.is_one_host else store.get(_ADDRESS_KEY).decode()
        address = _own_address_towards(peer)
        with listen(address) as server:
            yield server, f"{address} {server.getsockname()[1]} {token}"
        return
    folder = _private_folder(token)
    folder.mkdir(mode=0o700)
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(str(folder / "socket"))
            server.listen(1024)
            yield server, token
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _shake_hands(opened: socket.socket, place: str, seconds: float, *, is_leader: bool) -> Link:
    """Has each side prove that it knows the secret, and returns the link between them.

    The key includes the leader's address, so that nobody can relay a handshake from another
    address.
    """
    key = f"{os.environ.get(SECRET, '')} {place}".encode(errors="replace")
    # Each side has its own key, so that an answer from one connection is of no use on another.
    ours = b"leader" if is_leader else b"follower"
    theirs = b"follower" if is_leader else b"leader"
    steps = [(connection.deliver_challenge, theirs), (connection.answer_challenge, ours)]
    if not is_leader:
        steps.reverse()
    wire: Any = _TimedWire(opened, time.monotonic() + seconds)
    for step, side in steps:
        step(wire, side + key)
    return Link(opened)


@dataclass
class _TimedWire:
    """The connection that `multiprocessing`'s challenges run on, with one deadline for them all."""

    opened: socket.socket
    deadline: float

    def send_bytes(self, data: bytes) -> None:
        self.opened.sendall(bytes([len(data)]) + data)

    def recv_bytes(self, longest: int) -> bytes:
        return self._read(self._read(1)[0])

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            self.opened.settimeout(max(self.deadline - time.monotonic(), 0.001))
            if not (part := self.opened.recv(count - len(data))):
                raise EOFError
            data += part
        return data


def _is_private(launch: TorchrunLaunch) -> bool:
    """Tells whether the launched processes can meet at a Unix socket, which needs no secret."""
    return launch.is_one_host and sys.platform != "win32"


def _private_folder(token: str) -> Path:
    if not token.isalnum():
        raise StartError("somebody else has written to torchrun's store")
    return SHORT_TEMP / f"c10d-place-{token}"


def _check_is_ours(folder: Path) -> None:
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise StartError(f"torchrun's store leads to {folder}, which is not this user's alone")


def _own_address_towards(host: str) -> str:
    """Returns this machine's address on the route to `host`.

    Only the route is looked up: connecting a datagram socket sends nothing.
    """
    errors = []
    for family, kind, _, _, address in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
        except OSError as error:
            errors.append(error)
    raise errors[0]


def _rendezvous(launch: TorchrunLaunch, seconds: float) -> "Store":
    """Returns torchrun's store, under a prefix that belongs to this run of pytest alone."""
    import torch.distributed as dist

    store = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))[0]
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    # A launched script may run pytest several times.
    return dist.PrefixStore(str(store.add(f"pytest-c10d/runs/{launch.position.rank}", 1)), store)
