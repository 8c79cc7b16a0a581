"""The connection between the leader, which is rank 0's launched process, and one follower."""

import socket
import threading
from multiprocessing import connection

import psutil

from ..base import Channel

HEARTBEAT = "heartbeat"
SILENCE_SECONDS = 20
LOOPBACK = "127.0.0.1"


class Link(Channel):
    """A channel over a socket, which two threads can send on."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        self.own_address = LOOPBACK
        if connected.family in (socket.AF_INET, socket.AF_INET6):
            self.own_address = connected.getsockname()[0]
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                # A host that loses power does not close its connections, so they must time out.
                limit = SILENCE_SECONDS * 1000
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)
        super().__init__(connection.Connection(connected.detach()))
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            super().send(message)


def interface_of(address: str) -> str | None:
    """Returns the name of the network interface that has this address, or None if none has."""
    plain = address.removeprefix("::ffff:")
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == plain for entry in entries):
            return name
    return None
