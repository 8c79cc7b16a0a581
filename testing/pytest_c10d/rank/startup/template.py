"""The template: it has collected the tests, runs none, and forks a rank when asked."""

import gc
import os
import pickle
import select
import signal
import socket
import sys
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..._compat import python_api
from ...launch import keeper
from ...launch.files import RankFiles
from ...protocol.template import Finish, Fork, Import, Kill, Read, Reaped, TemplateReady
from .. import destructors, inherited, preloaded
from . import heap, preloading

_FORKS_FOR_HUGE_PAGES = 40
"""Those take a moment to make, which fewer forks would not win back."""


def serve(
    control: "Connection[Any, Any]",
    read_at_load: dict[str, Read],
    expected_forks: int,
    *,
    for_programs: bool,
) -> tuple["Connection[Any, Any]", RankFiles] | None:
    """Returns a forked rank's channel and files in that rank, and None when told to finish."""
    on_child_exit = signal.getsignal(signal.SIGCHLD)
    wakeup = keeper.wake_on_child_exit()
    ranks: dict[int, str] = {}
    forks = 0
    huge_pages_at = 0 if expected_forks >= _FORKS_FOR_HUGE_PAGES else _FORKS_FOR_HUGE_PAGES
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
        if isinstance(request, Import):
            control.send(_prepare(request, for_programs)._replace(read_at_load=read_at_load))
        elif isinstance(request, Kill):
            for pid in [pid for pid, stem in ranks.items() if stem == request.stem]:
                keeper.kill_tree(pid)
        elif isinstance(request, Finish):
            for pid in ranks:
                keeper.kill_tree(pid)
            break
        elif isinstance(request, Fork):
            channel = _receive_descriptor(control)
            if forks == huge_pages_at:
                heap.use_huge_pages()
            if not (pid := _fork()):
                break
            os.close(channel)
            ranks[pid], forks = request.stem, forks + 1
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, on_child_exit)
    for descriptor in wakeup:
        os.close(descriptor)
    if isinstance(request, Finish):
        return None
    control.close()
    return Connection(channel), _become_rank(RankFiles(Path(request.stem)))


def _prepare(request: Import, for_programs: bool) -> TemplateReady:
    preloaded.environment.update(os.environ)
    ready = preloading.preload(request)
    inherited.note()
    if for_programs:
        destructors.note()
    # A collection in a rank would otherwise write to, and so copy, every page with an object.
    gc.freeze()
    # It empties Python's lists of spare objects, which lie on as many pages.
    gc.collect()
    python_api.clear_type_cache()
    heap.plug_holes()
    return ready


def _receive_descriptor(control: "Connection[Any, Any]") -> int:
    with socket.fromfd(control.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as carrier:
        descriptor = socket.recv_fds(carrier, 1, 1)[1][0]
    os.set_inheritable(descriptor, False)
    return descriptor


def _fork() -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        # Python warns of other threads, which are there only if the user insisted on fork.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _become_rank(files: RankFiles) -> RankFiles:
    os.setpgid(0, 0)
    inherited.separate()
    for target, stream in ((1, "stdout"), (2, "stderr")):
        descriptor = files.open(stream)
        os.dup2(descriptor, target)
        os.close(descriptor)
    return files


def _reap(ranks: dict[int, str], control: "Connection[Any, Any]") -> None:
    for pid in list(ranks):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if not has_ended:
            continue
        keeper.kill_group(pid)
        control.send_bytes(pickle.dumps(Reaped(ranks.pop(pid), os.waitstatus_to_exitcode(status))))
