"""Where a template or a spawned rank begins: it repeats the controller's pytest run."""

import faulthandler
import os
import sys
from multiprocessing import connection as connections
from typing import Any

import pytest

from ..files import RankFiles
from . import accepting
from .collection import WorkerPlugin


def main() -> None:
    role, handle = sys.argv[1], int(sys.argv[2])
    connection = _inherit(handle)
    invocation, stem = connection.recv()
    faulthandler.enable()
    sys.path[:] = invocation.sys_path
    sys.argv = ["pytest", *invocation.args]
    accepting.intercept()
    plugin = WorkerPlugin(role, connection, invocation, RankFiles(stem))
    # A worker that gets as far as serving never returns from this.
    status = pytest.main(list(invocation.args), plugins=[*invocation.plugins, plugin])
    sys.stdout.flush()
    os._exit(status or 1)


def _inherit(handle: int) -> Any:
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
        return connections.PipeConnection(handle)
    os.set_inheritable(handle, False)
    return connections.Connection(handle)
