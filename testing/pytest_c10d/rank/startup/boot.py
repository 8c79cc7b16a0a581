"""Where a template or a spawned rank begins: it repeats the controller's pytest run."""

import faulthandler
import gc
import os
import sys
import traceback
from multiprocessing import connection as connections
from typing import Any

import pytest

from ..._compat import python_api
from ...launch.files import RankFiles
from .. import ending, expecttest_accept, generators, inherited, variables
from ..import_hooks import when_imported
from .collection import RankPlugin


def main() -> None:
    role, handle = sys.argv[1], int(sys.argv[2])
    connection = _inherit(handle)
    invocation, stem = connection.recv()
    faulthandler.enable()
    if invocation.environment is not None:
        # `RankPlugin` undoes these once pytest is up.
        variables.apply(invocation.environment)
        os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS="")
    if os.environ.get("PYTHONHASHSEED") == str(invocation.load_seed):
        # It has done its work, and the processes that a test starts must not share it.
        del os.environ["PYTHONHASHSEED"]
    generators.take_over(invocation.load_seed)
    if role == "template":
        when_imported("torch", inherited.keep_torchs_operators)
    os.environ.update(invocation.xdist_variables)
    sys.path[:] = invocation.sys_path
    sys.argv = ["pytest", *invocation.args]
    expecttest_accept.intercept()
    plugin = RankPlugin(role, connection, invocation, RankFiles(stem))
    try:
        status = pytest.main(list(invocation.args), plugins=[*invocation.plugins, plugin])
        # pytest's own status speaks of tests, and this process has reported none to it.
        is_sound = plugin.has_served and status != pytest.ExitCode.INTERNAL_ERROR
        status = 0 if is_sound else status or 1
    except BaseException:
        traceback.print_exc()
        status = 1
    if role == "rank":
        # What the tests' modules hold would otherwise never be freed, nor flushed.
        gc.unfreeze()
    if plugin.may_exit_in_full:
        ending.close_wrapping_files()
        # Destructors run only then, and may crash.
        sys.exit(status)
    python_api.run_exit_handlers()
    if role == "rank":
        ending.finalize_what_is_left()
    os._exit(status)


def _inherit(handle: int) -> Any:
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
        return connections.PipeConnection(handle)
    os.set_inheritable(handle, False)
    return connections.Connection(handle)
