"""A stand-in for torchrun's agent, for tests that ask for torchrun's environment."""

import os
import select
import socket
import sys
import uuid
from collections.abc import Sequence

from ..errors import StartError
from . import torchrun_env

_LOOPBACK = "127.0.0.1"


class Agent:
    """Stands in for torchrun's agent in one test: holds MASTER_PORT, and makes the variables.

    A rank redirects `init_process_group` at that port to one of the runner's stores. So a TCPStore
    server is needed only for code that connects to the port by itself, and starts only then.
    """

    def __init__(self, nodes: Sequence[int], listening: tuple[str, socket.socket] | None) -> None:
        """Reserves a port on loopback, unless `listening` gives an address and a socket.

        `nodes` has the number of each rank's machine.
        """
        self._nodes = nodes
        listening = listening or (_LOOPBACK, socket.create_server((_LOOPBACK, 0), backlog=1024))
        self._host, self._listener = listening
        self._run_id = str(uuid.uuid4())
        self._server: object = None
        self.port: int = self._listener.getsockname()[1]

    def variables(self, rank: int) -> dict[str, str]:
        """Returns the variables that torchrun would give this rank."""
        node = self._nodes[rank]
        machines = sorted(set(self._nodes))
        size = len(self._nodes)
        values = {
            "RANK": rank,
            "LOCAL_RANK": self._nodes[:rank].count(node),
            "GROUP_RANK": machines.index(node),
            "ROLE_RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": self._nodes.count(node),
            "GROUP_WORLD_SIZE": len(machines),
            "ROLE_WORLD_SIZE": size,
            "MASTER_ADDR": self._host,
            "MASTER_PORT": self.port,
            torchrun_env.MARK: self._run_id,
        }
        on_error = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
        return {name: str(values[name]) for name in torchrun_env.FOR_EACH_RANK} | {
            "ROLE_NAME": "default",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_ERROR_FILE": "",
            on_error: os.environ.get(on_error, "1"),
        }

    def serve_if_called(self) -> None:
        """Starts the TCPStore server if a rank is connecting to MASTER_PORT.

        The rank waits until then, so call this method often.
        """
        if self._listener.fileno() < 0 or not select.select([self._listener], [], [], 0)[0]:
            return
        if sys.platform == "win32":
            raise StartError(
                "a rank connected to MASTER_PORT by itself. On Windows a TCPStore would listen on "
                "every interface, so only init_process_group can meet there"
            )
        import torch.distributed as dist

        self._server = dist.TCPStore(
            self._host,
            self.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=self._listener.detach(),
        )

    def close(self) -> None:
        self._server = None
        self._listener.close()
