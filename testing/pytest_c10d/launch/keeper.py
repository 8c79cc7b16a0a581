"""The parent of a template or a spawned rank on POSIX. It outlasts the controller to clean up.

Run as: keeper.py CHANNEL_DESCRIPTOR COMMAND...
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
from typing import NoReturn

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_LIFELINE = 0
_FATAL = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


class _Signalled(Exception):
    """The keeper itself was told to end."""


def keep(channel: int, command: list[str]) -> NoReturn:
    """Run the command until it ends or stdin closes. Leave no descendant, and tell its status."""
    controller = os.getppid()
    if sys.platform == "linux":
        # Orphans come to us instead of init, so that not even a daemon gets away.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    no_input = (os.POSIX_SPAWN_OPEN, _LIFELINE, os.devnull, os.O_RDONLY, 0)
    kept = os.posix_spawn(command[0], command, os.environ, file_actions=[no_input], setpgroup=0)
    os.close(channel)
    try:
        status = _watch(kept, controller)
    except _Signalled as signalled:
        status, fatal = None, signalled.args[0]
    finally:
        for number in _FATAL:
            signal.signal(number, signal.SIG_IGN)
        kill_group(kept)
        _kill_descendants()
    if status is None:
        signal.signal(fatal, signal.SIG_DFL)
        signal.raise_signal(fatal)
    with contextlib.suppress(OSError):
        os.write(_LIFELINE, str(status).encode())
    os._exit(0)


def wake_on_child_exit() -> tuple[int, int]:
    """A pipe whose first end becomes readable when a child ends."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    return readable, writable


def kill_group(leader: int) -> None:
    # A group's id is not reused while it has members, so this reaches only our own.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _watch(kept: int, controller: int) -> int:
    wakeup, _ = wake_on_child_exit()
    for number in _FATAL:
        signal.signal(number, _give_up)
    watched = [wakeup, _LIFELINE]
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == kept:
            return os.waitstatus_to_exitcode(status)
        if pid:
            continue
        ready = select.select(watched, [], [], 0.5)[0]
        if wakeup in ready:
            os.read(wakeup, 4096)
        if _LIFELINE in ready or os.getppid() != controller:
            watched = [wakeup]
            kill_tree(kept)


def _kill_descendants() -> None:
    while children := psutil.Process().children():
        for child in children:
            kill_tree(child.pid)
        for child in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child.pid, 0)


def _give_up(number: int, frame: object) -> NoReturn:
    raise _Signalled(number)


if __name__ == "__main__":
    keep(int(sys.argv[1]), sys.argv[2:])
