"""The keeper: the parent of each new interpreter on POSIX. It outlasts the controller to clean up.

Run as: keeper.py LIFELINE_DESCRIPTOR. The lifeline is a pipe to the controller, and closes when the
controller ends. Over it the controller sends the command, the command's variables, the descriptors
that only the command may hold, and then any signals. The keeper sends back the exit status.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_FATAL = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


class _Signalled(Exception):
    """Raised when the keeper itself gets a signal that tells it to end."""


def keep(lifeline: "Connection[Any, Any]") -> NoReturn:
    """Runs the command until it ends or the lifeline closes, and then kills every descendant."""
    controller = os.getppid()
    if sys.platform == "linux":
        # Orphans become the keeper's children instead of init's, so not even a daemon gets away.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(lifeline.fileno(), False)
    command, env, descriptors = lifeline.recv()
    kept = os.posix_spawn(command[0], command, env, setpgroup=0)
    for descriptor in descriptors:
        os.close(descriptor)
    try:
        status = _watch(kept, controller, lifeline)
    except _Signalled as signalled:
        status = None
        fatal = signalled.args[0]
    finally:
        for number in _FATAL:
            signal.signal(number, signal.SIG_IGN)
        kill_group(kept)
        _kill_descendants()
    if status is None:
        signal.signal(fatal, signal.SIG_DFL)
        signal.raise_signal(fatal)
    with contextlib.suppress(OSError):
        lifeline.send(status)
    os._exit(0)


def wake_on_child_exit() -> tuple[int, int]:
    """Returns the read and write ends of a pipe that becomes readable when a child process ends."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    return readable, writable


def kill_group(leader: int, number: int = signal.SIGKILL) -> None:
    """Sends a signal to the process group of `leader`, if the group still exists."""
    # A group's id is not reused while it has members, so the signal reaches no stranger.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def kill_tree(pid: int) -> None:
    """Kills a process and all its descendants."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _watch(kept: int, controller: int, lifeline: "Connection[Any, Any]") -> int:
    """Passes on the controller's signals until the kept process ends, and returns its status."""
    wakeup, _ = wake_on_child_exit()
    for number in _FATAL:
        signal.signal(number, _give_up)
    watched = [wakeup, lifeline.fileno()]
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == kept:
            return os.waitstatus_to_exitcode(status)
        if pid:
            continue
        ready = select.select(watched, [], [], 0.5)[0]
        if wakeup in ready:
            os.read(wakeup, 4096)
        asked = _next_signal(lifeline) if lifeline.fileno() in ready else None
        if asked == signal.SIGKILL or os.getppid() != controller:
            watched = [wakeup]
            kill_tree(kept)
        elif asked:
            kill_group(kept, asked)


def _next_signal(lifeline: "Connection[Any, Any]") -> int:
    """Returns the signal that the controller asks for, or SIGKILL if the lifeline has closed."""
    try:
        return int(lifeline.recv())
    except (EOFError, OSError):
        return signal.SIGKILL


def _kill_descendants() -> None:
    """Kills and reaps the keeper's children until none is left, adopted orphans included."""
    while children := psutil.Process().children():
        for child in children:
            kill_tree(child.pid)
        for child in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child.pid, 0)


def _give_up(number: int, frame: object) -> NoReturn:
    raise _Signalled(number)


if __name__ == "__main__":
    keep(Connection(int(sys.argv[1])))
