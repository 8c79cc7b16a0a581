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
    """Stands in for torchrun's agent in one test: it holds MASTER_PORT, and gives the variables.

    Ranks take `init_process_group` at that port to a store of the runner's. So a server is
    needed only for code that connects by itself, and starts only then.
    """

    def __init__(self, nodes: Sequence[int], listening: tuple[str, socket.socket] | None) -> None:
        """`nodes` has each rank's machine."""
        self._nodes = nodes
        listening = listening or (_LOOPBACK, socket.create_server((_LOOPBACK, 0), backlog=1024))
        self._host, self._listener = listening
        self._run_id = str(uuid.uuid4())
        self._server: object = None
        self.port: int = self._listener.getsockname()[1]

    def variables(self, rank: int) -> dict[str, str]:
        node, machines, size = self._nodes[rank], sorted(set(self._nodes)), len(self._nodes)
        values = (
            *(rank, self._nodes[:rank].count(node), machines.index(node), rank),
            *(size, self._nodes.count(node), len(machines), size),
            *(self._host, self.port, self._run_id),
        )
        on_error = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
        return dict(zip(torchrun_env.FOR_EACH_RANK, map(str, values), strict=True)) | {
            "ROLE_NAME": "default",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_ERROR_FILE": "",
            on_error: os.environ.get(on_error, "1"),
        }

    def serve_if_called(self) -> None:
        """Call it often."""
        if self._listener.fileno() < 0 or not select.select([self._listener], [], [], 0)[0]:
            return
        if sys.platform == "win32":
            raise StartError(
                "a rank connected to MASTER_PORT by itself. On Windows a TCPStore would listen on "
                "every interface, so only init_process_group can meet there"
            )
        import torch.distributed as dist

        self._server = dist.TCPStore(
            *(self._host, self.port),
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=self._listener.detach(),
        )

    def close(self) -> None:
        self._server = None
        self._listener.close()
