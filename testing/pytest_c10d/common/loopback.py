"""Places to meet that no other machine can reach."""

import socket
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist

HOST = "127.0.0.1"
NOT_ON_WINDOWS = "a TCPStore cannot adopt a socket there, so it would listen on every interface"
NO_DNS = {"RES_OPTIONS": "attempts:0"}
"""For ranks with a TCPStore, which asks DNS for a name even for loopback, and may wait 5 s."""


def serve(**arguments: Any) -> dist.TCPStore:
    """Start a server on a free port. Left to itself, a TCPStore listens on every interface."""
    with socket.socket() as listener:
        listener.bind((HOST, 0))
        port = listener.getsockname()[1]
        # The server closes the descriptor.
        descriptor = listener.detach()
    return dist.TCPStore(HOST, port, is_master=True, master_listen_fd=descriptor, **arguments)


def file_url(path: Path) -> str:
    """Only on Windows does torch undo the escapes in a file URL, such as that of a space."""
    return path.as_uri() if sys.platform == "win32" else f"file://{path}"
