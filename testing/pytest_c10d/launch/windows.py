"""Process trees on Windows, where a Job Object ends a program and all that it started."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from ctypes import wintypes
from typing import Any

import psutil

from ..protocol.reports import Exited

assert sys.platform == "win32"

_KILL_ON_JOB_CLOSE = 0x2000
_DIE_ON_UNHANDLED_EXCEPTION = 0x400
_EXTENDED_LIMIT_INFORMATION = 9
_CREATE_SUSPENDED = 0x4
_PROCESS_SET_QUOTA_AND_TERMINATE = 0x0101

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = wintypes.HANDLE
_kernel.OpenProcess.restype = wintypes.HANDLE


class _Limits(ctypes.Structure):
    """The Windows structure JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("process_limit", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


def _checked(result: Any) -> Any:
    """Returns the result of a Windows call, or raises the call's error if it failed."""
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class ProcessTree:
    """A program and its descendants, held in a Job Object that ends them with the controller."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        handle: int | None = None,
        **options: Any,
    ) -> None:
        """Starts the command, which inherits `handle`. The `options` go to `subprocess.Popen`."""
        job = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
        self._job: wintypes.HANDLE | None = job
        # Without the second flag, a crash waits for someone to close its dialog.
        limits = _Limits(flags=_KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION)
        _checked(
            _kernel.SetInformationJobObject(
                job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
            )
        )
        handles = [] if handle is None else [handle]
        for one in handles:
            os.set_handle_inheritable(one, True)
        self._process = subprocess.Popen(
            command,
            env=env,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            # The process is suspended until it is in the job, because a virtual environment's
            # python.exe starts the real interpreter at once. The new process group makes Ctrl-C
            # reach only the controller.
            creationflags=_CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP,
            **options,
        )
        try:
            self._enter(job)
        except BaseException:
            self._process.kill()
            raise

    def _enter(self, job: wintypes.HANDLE) -> None:
        """Puts the suspended process in the job, and then lets the process run."""
        pid = self._process.pid
        opened = _checked(_kernel.OpenProcess(_PROCESS_SET_QUOTA_AND_TERMINATE, False, pid))
        try:
            _checked(_kernel.AssignProcessToJobObject(job, wintypes.HANDLE(opened)))
        finally:
            _kernel.CloseHandle(wintypes.HANDLE(opened))
        psutil.Process(pid).resume()

    def exited(self) -> Exited | None:
        """Returns how the program ended, or None while it runs."""
        return None if self._process.poll() is None else self.wait()

    def send_signal(self, number: int) -> None:
        """Ends the tree, since Windows has no signals to pass on."""
        self.kill()

    def kill(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            _kernel.TerminateJobObject(job, 1)
            _kernel.CloseHandle(job)

    def wait(self) -> Exited:
        return Exited(self._process.wait())
