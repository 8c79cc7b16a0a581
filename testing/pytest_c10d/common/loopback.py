"""A TCPStore server that no other machine can reach."""

import socket
from typing import Any

import torch.distributed as dist

HOST = "127.0.0.1"
NOT_ON_WINDOWS = "a TCPStore cannot adopt a socket there, so it would listen on every interface"


def serve(**arguments: Any) -> dist.TCPStore:
    """Start a server on a free port. Left to itself, a TCPStore listens on every interface."""
    with socket.socket() as listener:
        listener.bind((HOST, 0))
        port = listener.getsockname()[1]
        # The server closes the descriptor.
        descriptor = listener.detach()
    return dist.TCPStore(HOST, port, is_master=True, master_listen_fd=descriptor, **arguments)
