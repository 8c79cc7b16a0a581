"""Where a template or a spawned rank begins: it repeats the controller's pytest run."""

import dataclasses
import faulthandler
import os
import sys
import traceback
from multiprocessing import connection as connections
from typing import Any

import pytest

from ..._compat import python_api
from ...launch.files import RankFiles
from ...protocol.alone import ALONE, Alone
from ...protocol.orders import Invocation
from .. import accepting
from .collection import RankPlugin


def main() -> None:
    role, handle = sys.argv[1], int(sys.argv[2])
    connection = _inherit(handle)
    invocation, stem = connection.recv()
    faulthandler.enable()
    if ALONE in os.environ:
        invocation = _alone(invocation, Alone.loads(os.environ.pop(ALONE)))
    os.environ.update(invocation.xdist_variables)
    sys.path[:] = invocation.sys_path
    sys.argv = ["pytest", *invocation.args]
    accepting.intercept()
    plugin = RankPlugin(role, connection, invocation, RankFiles(stem))
    try:
        status = pytest.main(list(invocation.args), plugins=[*invocation.plugins, plugin])
        # pytest's own status speaks of tests, and this process has reported none to it.
        is_sound = plugin.has_served and status != pytest.ExitCode.INTERNAL_ERROR
        status = 0 if is_sound else status or 1
    except BaseException:
        traceback.print_exc()
        status = 1
    if plugin.may_exit_in_full:
        # Destructors run only then, and may crash.
        sys.exit(status)
    python_api.run_exit_handlers()
    os._exit(status)


def _alone(run: Invocation, alone: Alone) -> Invocation:
    os.environ.update(alone.environment)
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS="")
    path, args = tuple(alone.sys_path), tuple(alone.args)
    return dataclasses.replace(
        run,
        args=args,
        sys_path=path,
        plugins=(),
        xdist_input=None,
        options=alone.options,
        environment=alone.environment,
    )


def _inherit(handle: int) -> Any:
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
        return connections.PipeConnection(handle)
    os.set_inheritable(handle, False)
    return connections.Connection(handle)
