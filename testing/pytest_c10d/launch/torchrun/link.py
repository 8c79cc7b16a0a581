"""The connection between the launched process of rank 0 and each of the others."""

import contextlib
import ipaddress
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from multiprocessing import AuthenticationError, connection
from typing import Any

import psutil

from ..base import Channel
from ..torchrun_env import Launch

HEARTBEAT = "heartbeat"
SILENCE_SECONDS = 20
_KEY = "pytest-c10d/leader"


class Link(Channel):
    """A channel that two threads can send on."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # A host that loses power closes nothing.
            connected.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000
            )
        self.own_address: str = connected.getsockname()[0]
        super().__init__(connection.Connection(connected.detach()))
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            super().send(message)


def leader_address(launch: Launch) -> str:
    return "127.0.0.1" if launch.is_one_host else launch.master_address


def listen(launch: Launch) -> socket.socket:
    """On loopback, unless other hosts have to come in."""
    address = leader_address(launch)
    with contextlib.suppress(ValueError):
        if address == "localhost" or ipaddress.ip_address(address).is_loopback:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            return socket.create_server((address, 0), family=family, backlog=1024)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0), backlog=1024)


def accept(launch: Launch, seconds: float) -> Iterator[Link]:
    """Yields a link to each other launched process, as it comes."""
    secret = secrets.token_hex()
    deadline = time.monotonic() + seconds
    with listen(launch) as server:
        # Held to the end: without torchrun's own store, this process serves it.
        store = _rendezvous(launch, seconds)
        store.set(_KEY, f"{server.getsockname()[1]} {secret}")
        awaited = launch.size - 1
        while awaited:
            server.settimeout(max(deadline - time.monotonic(), 0.001))
            link = Link(server.accept()[0])
            try:
                if not link.connection.poll(SILENCE_SECONDS):
                    raise EOFError
                connection.answer_challenge(link.connection, secret.encode())
                connection.deliver_challenge(link.connection, secret.encode())
            except (AuthenticationError, AssertionError, EOFError, OSError):
                link.close()
                continue
            awaited -= 1
            yield link


def connect(launch: Launch, seconds: float) -> Link:
    port, secret = _rendezvous(launch, seconds).get(_KEY).decode().split()
    link = Link(socket.create_connection((leader_address(launch), int(port)), seconds))
    connection.deliver_challenge(link.connection, secret.encode())
    connection.answer_challenge(link.connection, secret.encode())
    return link


def interface_of(address: str) -> str | None:
    plain = address.removeprefix("::ffff:")
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == plain for entry in entries):
            return name
    return None


def _rendezvous(launch: Launch, seconds: float) -> Any:
    import torch.distributed as dist

    store = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))[0]
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    # A launched script may run pytest several times.
    return dist.PrefixStore(str(store.add(f"pytest-c10d/runs/{launch.position.rank}", 1)), store)
