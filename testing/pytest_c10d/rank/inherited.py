"""What a forked rank has from its template, and that a process of its own would have made anew."""

import atexit
import contextlib
import functools
import gc
import io
import os
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

from .. import finalizers
from .._compat import python_api
from ..protocol.template import is_torchs_own
from . import generators

_UNDOING = frozenset(
    (
        *("os.remove", "os.rmdir", "shutil.rmtree", "os.kill", "os.killpg"),
        # These are the ways to ask another process to do so.
        *("os.system", "subprocess.Popen", "socket.connect"),
    )
)

files: list[io.IOBase] = []
with_finalizers: list[object] = []
"""The template's objects that have a `__del__`, which may remove what all ranks share."""
_module_ids: set[int] = set()
_descriptors: list[int] = []
_finalizers: set[Any] = set()
_guarded: set[int] = set()
"""The threads that are running one of the template's exit handlers."""


class _Shared(PermissionError):
    """An exit handler of the template's has tried to undo what other ranks still need."""


def keep_torchs_operators(_: object) -> None:
    """In the template, as torch has loaded. Each rank's exit would look at hundreds of these."""
    own = (one for one, function in python_api.finalizers().items() if _is_torchs(function))
    python_api.keep_for_good([finalizer.detach() for finalizer in own])


def _is_torchs(function: object) -> bool:
    """torch's finalizers only unregister operators, which is slow."""
    return is_torchs_own(str(getattr(function, "__module__", "")))


def note() -> None:
    """In the template, after it has loaded modules."""
    objects = gc.get_objects()
    _module_ids.update(map(id, sys.modules.values()))
    generators.note_numpys(objects)
    for one in finalizers.among(objects):
        if not issubclass(type(one), io.IOBase):
            with_finalizers.append(one)
        elif finalizers.is_open_for_writing(one):
            files.append(one)
    for finalizer, function in python_api.finalizers().items():
        finalizer.atexit &= not _is_torchs(function)
        _finalizers.add(finalizer)
    with contextlib.suppress(FileNotFoundError):
        _descriptors[:] = filter(_is_read_from, map(int, os.listdir("/proc/self/fd")))


def withhold_modules() -> None:
    """From the end of the interpreter, which would empty each."""
    names = [name for name, module in list(sys.modules.items()) if id(module) in _module_ids]
    python_api.keep_for_good([sys.modules.pop(name) for name in names])


def separate() -> None:
    """In a rank that has just been forked."""
    for descriptor in _descriptors:
        with contextlib.suppress(OSError):
            _open_again(descriptor)
    python_api.forget_child_processes()
    # Handlers run last to first, so this comes between the rank's own and the template's.
    atexit.register(_guard_the_rest)


def call_guarded(handler: Callable[[], object]) -> None:
    """It may save what this rank has gathered. It is stopped if it deletes or ends anything."""
    was_guarded = threading.get_ident() in _guarded
    _guard()
    with contextlib.suppress(_Shared):
        try:
            handler()
        finally:
            if not was_guarded:
                end_guard()


def finalize() -> None:
    """Calls the `__del__` of the template's objects, which may save what this rank has gathered."""
    for one in reversed(with_finalizers):
        finalizer = type(one).__del__  # type: ignore[attr-defined]
        if isinstance(finalizer, FunctionType) and _may_save(finalizer.__module__):
            with contextlib.suppress(Exception):
                call_guarded(functools.partial(finalizer, one))


def _may_save(module: str) -> bool:
    """The finalizers of torch and Python only free what the template still needs."""
    return not is_torchs_own(module) and module.partition(".")[0] not in sys.stdlib_module_names


def end_guard() -> None:
    _guarded.discard(threading.get_ident())


def _guard() -> None:
    if not hasattr(sys.unraisablehook, "is_guarding"):
        tell = sys.unraisablehook

        def hook(unraisable: Any) -> None:
            if not isinstance(unraisable.exc_value, _Shared):
                tell(unraisable)

        vars(hook)["is_guarding"], sys.unraisablehook = True, hook
        sys.addaudithook(_audit)
    _guarded.add(threading.get_ident())


def _audit(event: str, _: object, undoing: Any = _UNDOING, guarded: Any = _guarded) -> None:
    """Its defaults outlast this module's names, as the interpreter ends."""
    if guarded and event in undoing and threading.get_ident() in guarded:
        raise _Shared


def _guard_the_rest() -> None:
    # The template has registered the handlers of these two, but they also end the rank's own.
    for finalizer in reversed(python_api.finalizers()):
        try:
            if finalizer.atexit:
                call_guarded(finalizer) if finalizer in _finalizers else finalizer()
        except Exception:
            sys.excepthook(*sys.exc_info())
    python_api.end_child_processes()
    _guard()


def _is_read_from(descriptor: int) -> bool:
    """A file that is only written keeps one position, or a test would write over the last one's."""
    import fcntl

    try:
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        return stat.S_ISREG(os.fstat(descriptor).st_mode) and flags & os.O_ACCMODE != os.O_WRONLY
    except OSError:
        return False


def _open_again(descriptor: int) -> None:
    """A fork shares the position of each open file with the template and all its other forks."""
    import fcntl

    path, flags = f"/proc/self/fd/{descriptor}", fcntl.fcntl(descriptor, fcntl.F_GETFL)
    flags &= os.O_ACCMODE | os.O_APPEND
    # Shared memory has no name either, but a copy would not be what is mapped.
    if os.fstat(descriptor).st_nlink or os.readlink(path).startswith(("/dev/shm", "/memfd:")):
        own = os.open(path, flags)
    else:
        with open(path, "rb") as source, tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(source, copy)
            own = os.open(f"/proc/self/fd/{copy.fileno()}", flags)
    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(own)
