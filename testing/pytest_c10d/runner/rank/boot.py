"""Where a template or a spawned rank begins: it repeats the controller's pytest run."""

import faulthandler
import os
import sys
from multiprocessing.connection import Connection
from typing import Any

import pytest

from ..files import RankFiles
from . import accepting, keeper
from .collection import WorkerPlugin


def main() -> None:
    role, handle = sys.argv[1], int(sys.argv[2])
    keeper.fork_worker(handle)
    os.set_inheritable(handle, False)
    connection: Connection[Any, Any] = Connection(handle)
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
