"""The entry point of a fork server or a spawned rank.

A rank goes on from here to repeat the controller's pytest run.
"""

import faulthandler
import os
import sys
import tempfile
import traceback
from multiprocessing import connection as connections
from typing import Any, NoReturn

import pytest

from ... import gc_pause
from ...early import generators, script
from ...protocol.orders import Invocation
from .. import ending, variables
from ..phases import expecttest_accept
from .session import RankPlugin


def main() -> NoReturn:
    """Runs this process as a fork server or as a rank, as its command line says."""
    role, handle = sys.argv[1:]
    connection = _inherit(int(handle))
    faulthandler.enable()
    gc_pause.hide_pauses()
    first = connection.recv()
    seed = first.seed if role == "server" else first.load_seed
    if os.environ.get("PYTHONHASHSEED") == str(seed):
        # Python has read the hash seed, and the processes that a test starts must not share it.
        del os.environ["PYTHONHASHSEED"]
    generators.take_over(seed)
    if role == "server":
        from . import server  # Only POSIX can import it.

        # Preloaded packages ask for GPUs as they load.
        script.pretend_if_asked()
        _be_a_rank(*server.serve(connection, first), is_forked=True)
    _be_a_rank(connection, first, is_forked=False)


def _be_a_rank(
    connection: "connections.Connection[Any, Any]", run: Invocation, *, is_forked: bool
) -> NoReturn:
    """Applies the rank's variables and seeds, runs pytest with `RankPlugin`, and exits."""
    variables.apply((*run.seat.env, *run.xdist_variables.items()))
    tempfile.tempdir = None
    script.pretend_if_asked()
    generators.seed(run.load_seed)
    sys.path[:] = run.sys_path
    sys.argv = ["pytest", *run.args]
    expecttest_accept.intercept()
    plugin = RankPlugin(connection, run, is_forked)
    try:
        status = pytest.main(list(run.args), plugins=[*run.plugins, plugin])
    except BaseException:
        plugin.problems.append(traceback.format_exc())
        status = pytest.ExitCode.INTERNAL_ERROR
    plugin.end(status)
    ending.end_quickly(status or 1, is_sound=False)


def _inherit(handle: int) -> Any:
    """Returns the connection to the controller, and keeps child processes from inheriting it."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
        return connections.PipeConnection(handle)
    os.set_inheritable(handle, False)
    return connections.Connection(handle)
