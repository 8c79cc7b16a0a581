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

import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.run  # noqa: F401
import warm_template


def serve():
    """Returns only in a forked process, with that process's request."""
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
        warm_template.use(warm)
    sys.argv[:] = args
    runpy.run_module(args[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    run(**serve())
