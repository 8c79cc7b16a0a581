"""The fork server, which imports torch once and then forks ranks on request.

It never loads the user's code, so the ranks inherit no state of that code.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from ..._compat import pytest_api
from ...launch import keeper
from ...launch.files import RankFiles
from ...protocol.orders import Invocation
from ...protocol.server import Kill, Load, Ready, Reaped

# Every rank would otherwise import these modules for itself.
_ALWAYS = ("torch", "numpy.random", "pytest_c10d.plugin", "pytest_c10d.run_ranks.bodies")


def serve(control: "Connection[Any, Any]", load: Load) -> tuple["Connection[Any, Any]", Invocation]:
    """Forks a rank for each request.

    It returns only in a forked rank, with that rank's channel and its request.
    """
    _import(load)
    control.send(Ready(_hazard()))
    wakeup = keeper.wake_on_child_exit()
    ranks: dict[int, str] = {}
    while True:
        ready = select.select([control.fileno(), wakeup[0]], [], [])[0]
        if wakeup[0] in ready:
            os.read(wakeup[0], 4096)
            _reap(ranks, control)
        if control.fileno() not in ready:
            continue
        try:
            request = control.recv()
        except (EOFError, OSError):
            os._exit(1)
        if isinstance(request, Kill):
            for pid in [pid for pid, stem in ranks.items() if stem == request.stem]:
                keeper.kill_tree(pid)
            continue
        channel = _receive_descriptor(control)
        pid = _fork()
        if pid == 0:
            break
        os.close(channel)
        ranks[pid] = str(request.stem)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor in wakeup:
        os.close(descriptor)
    control.close()
    _become_rank(RankFiles(request.stem))
    return Connection(channel), request


def _import(load: Load) -> None:
    sys.path[:] = load.sys_path
    for name in _ALWAYS:
        importlib.import_module(name)
    pytest_api.import_builtin_plugins()
    if load.is_traced and sys.modules["torch.distributed"].is_available():
        importlib.import_module("pytest_c10d.tracing.sampler").hooks.install()
    for name in load.packages:
        try:
            importlib.import_module(name)
        except ImportError as error:
            sys.exit(f"c10d_preload names {name!r}, which cannot be imported: {error}")
    # Python's manual advises this, since a fork's first garbage collection would copy every page.
    gc.freeze()


def _hazard() -> str | None:
    """Returns the reason why this process is not safe to fork, or None if it is safe."""
    torch = sys.modules["torch"]
    cause = "importing torch and the packages of c10d_preload"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return f"{cause} made a process group"
    if torch.cuda.is_initialized() or _has_opened_a_gpu():
        return f"{cause} initialised a GPU driver"
    if (others := psutil.Process().num_threads() - 1) > 0:
        named = [t.name for t in threading.enumerate() if t is not threading.main_thread()]
        which = ", ".join(named) or "native ones, as a tensor operation at import starts"
        return f"{cause} left {others} other thread(s) running ({which})"
    return None


def _has_opened_a_gpu() -> bool:
    """Tells whether this process has a GPU driver's device file open.

    `torch.cuda.is_available()` opens the driver, which `is_initialized()` does not show.
    """
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor).startswith(("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg")):
                return True
    return False


def _receive_descriptor(control: "Connection[Any, Any]") -> int:
    with socket.fromfd(control.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as carrier:
        descriptor = socket.recv_fds(carrier, 1, 1)[1][0]
    os.set_inheritable(descriptor, False)
    return descriptor


def _fork() -> int:
    with warnings.catch_warnings():
        # Python warns of other threads, which are there only if the user insisted on fork.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _become_rank(files: RankFiles) -> None:
    """Puts a new fork in a POSIX process group of its own, and sends its output to its files."""
    os.setpgid(0, 0)
    for target, stream in ((1, "stdout"), (2, "stderr")):
        descriptor = files.open(stream)
        os.dup2(descriptor, target)
        os.close(descriptor)


def _reap(ranks: dict[int, str], control: "Connection[Any, Any]") -> None:
    """Reports each rank that has exited, after killing the rest of its POSIX process group."""
    for pid in list(ranks):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            keeper.kill_group(pid)
            control.send(Reaped(ranks.pop(pid), os.waitstatus_to_exitcode(status)))
