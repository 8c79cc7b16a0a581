"""Imports torch once, and forks a process for each `python -m MODULE ARGS` that it is sent.

Importing torch is half of what a small nested run costs. Each request is a line of JSON. The answer
is two lines: the process's id, and later its exit status.
"""

import gc
import json
import os
import runpy
import signal
import sys
import tempfile
import weakref

import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.run  # noqa: F401
import warm_server

import pytest_c10d.controller.controller
import pytest_c10d.run_ranks.fixture  # noqa: F401
from pytest_c10d._compat import python_api


def serve():
    """Returns only in a forked process, with that process's request."""
    # torch's only unregister its operators.
    for finalizer in weakref.finalize._registry:
        finalizer.atexit = False
    gc.freeze()
    for line in sys.stdin:
        if not (pid := os.fork()):
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def run(args, folder, env, output, warm):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(os.devnull) as nothing, open(output, "w") as file:
        for source, target in ((nothing, 0), (file, 1), (file, 2)):
            os.dup2(source.fileno(), target)
    sys.path[:1] = [folder, *env["PYTHONPATH"].split(os.pathsep)]
    if warm:
        warm_server.use(warm)
    sys.argv[:] = args
    runpy.run_module(args[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    try:
        run(**serve())
    except SystemExit as leaving:
        if isinstance(leaving.code, int):
            # Freeing torch would take as long as a small run does.
            python_api.join_threads_for_good()
            python_api.run_exit_handlers()
            sys.stdout.flush()
            os._exit(leaving.code)
        raise
