"""Tells a launch's sandbox of each file that its program is about to change, or should not see."""

import _thread
import os
import sys

from .import_hooks import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any, Literal

    Kind = Literal["read", "replace", "change", "log", "make", "remove", "move"]

SANDBOX = "PYTEST_C10D_SANDBOX"
"""The variable with the two times between which earlier launches ran, and the sandbox's folder."""

# Each of Python's audit events lists its changes. A change is its kind, the index of the argument
# with the path, and the index of the argument with that path's dir_fd.
_EVENTS: "dict[str, list[tuple[Kind, int, int | None]]]" = {
    "os.mkdir": [("make", 0, 2)],
    "os.remove": [("remove", 0, 1)],
    "os.rmdir": [("remove", 0, 1)],
    "os.rename": [("move", 0, 2), ("remove", 1, 3)],
    "os.link": [("make", 1, 3)],
    "os.symlink": [("make", 1, 2)],
    "os.truncate": [("change", 0, None)],
    "shutil.rmtree": [("move", 0, None)],
    "sqlite3.connect": [("make", 0, None)],
}
_busy: set[int] = set()
"""The threads that are in the sandbox's own code."""


def watch() -> None:
    """Starts telling the launch's sandbox of file uses. It does nothing if there is no sandbox."""
    if SANDBOX not in os.environ:
        return
    *times, folder = os.environ[SANDBOX].split(" ", 2)
    since, until = map(float, times)

    def before(kind: "Kind", path: object) -> None:
        if not isinstance(path, str | bytes | os.PathLike) or _thread.get_ident() in _busy:
            return
        if kind != "read" or (os.path.isfile(path) and since < os.path.getmtime(path) < until):
            _tell(folder, kind, os.fsdecode(path))

    hear_of(before)


def hear_of(before: "Callable[[Kind, object], None]") -> None:
    """Arranges for `before` to be called ahead of each use of a file, until the process ends."""

    def hear(event: str, args: "tuple[Any, ...]") -> None:
        if event == "open":
            before(_kind_of_opening(args[0], args[2]), args[0])
        for kind, at, folder_at in _EVENTS.get(event, ()):
            if folder_at is None or args[folder_at] in (None, -1):
                before(kind, args[at])

    def wrap(owner: object, name: str, at: int) -> None:
        """Wraps a function that opens its file outside Python, where no audit event is raised."""
        write = getattr(owner, name)

        def told(*args: "Any", **kwargs: "Any") -> "Any":
            before("replace", args[at] if len(args) > at else kwargs.get("filename"))
            return write(*args, **kwargs)

        setattr(owner, name, told)

    sys.addaudithook(hear)
    when_imported("torch.serialization", lambda module: wrap(module, "_open_zipfile_writer", 0))
    for name in ("safetensors.torch", "safetensors.numpy"):
        when_imported(name, lambda module: wrap(module, "serialize_file", 1))


def _kind_of_opening(path: object, flags: int) -> "Kind":
    """Returns what opening a file with these `os.open` flags does to the file."""
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return "read"
    if flags & os.O_EXCL:
        return "make"
    if flags & os.O_APPEND and isinstance(path, str) and os.path.isabs(path):
        return "log"
    return "replace" if flags & os.O_TRUNC else "change"


def _is_a_probe_of_tempfiles() -> bool:
    """Tells whether `tempfile` is trying out a folder, with a file that it removes at once.

    It holds a lock meanwhile, for which the sandbox's imports would wait for ever.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_get_default_tempdir":
        frame = frame.f_back
    return frame is not None


def _tell(folder: str, kind: "Kind", path: str) -> None:
    if "__pycache__" in path or _is_a_probe_of_tempfiles():
        return
    _busy.add(_thread.get_ident())
    try:
        # The sandbox is imported only now, when its own imports can no longer hide a module of the
        # same name that lies beside the script.
        sandbox = __import__("pytest_c10d.tracing.files.sandbox", fromlist=["before"])
        sandbox.before(folder, kind, path)
    finally:
        _busy.discard(_thread.get_ident())
