"""Stores and URLs for a rendezvous that no other machine can reach."""

import socket
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist

HOST = "127.0.0.1"
NOT_ON_WINDOWS = "a TCPStore cannot adopt a socket there, so it would listen on every interface"
NO_DNS = {"RES_OPTIONS": "attempts:0"}
"""The environment that turns DNS off, for ranks that use a TCPStore.

A TCPStore asks DNS for a name even for loopback, and may wait 5 s for the answer.
"""


def serve(**arguments: Any) -> dist.TCPStore:
    """Starts a TCPStore server on a free loopback port.

    The socket is bound here because a TCPStore would otherwise listen on every interface.
    """
    with socket.socket() as listener:
        listener.bind((HOST, 0))
        port = listener.getsockname()[1]
        # The server closes the descriptor.
        descriptor = listener.detach()
    return dist.TCPStore(HOST, port, is_master=True, master_listen_fd=descriptor, **arguments)


def file_url(path: Path) -> str:
    """Returns the file URL of a path, in the form that torch reads on this platform.

    Only on Windows does torch undo the escapes in a file URL, such as that of a space.
    """
    return path.as_uri() if sys.platform == "win32" else f"file://{path}"
