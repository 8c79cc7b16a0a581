"""A file lock that any user of the machine can take, with a note of who holds it."""

import contextlib
import os
import sys
from pathlib import Path

from filelock import FileLock, Timeout

_LONGEST_NOTE = 300
# Another user may have put a link or a pipe in a file's place.
_AS_IT_IS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class Lock:
    """A lock that the system frees when its holder dies."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._note = path.with_suffix(".holder")
        self._held = contextlib.ExitStack()
        self.is_held = False

    def take(self, holder: str) -> bool:
        """Tries to take the lock without waiting, and tells whether that has succeeded."""
        try:
            with contextlib.ExitStack() as taking:
                _acquire(self._path, taking)
                self._held = taking.pop_all()
                self.is_held = True
        except (BlockingIOError, Timeout):
            return False
        # The note is only a courtesy. It cannot be written if another user's killed run left one.
        with contextlib.suppress(OSError):
            self._note.unlink(missing_ok=True)
            with self._note.open("x", encoding="utf-8", errors="replace") as file:
                file.write(holder)
        return True

    def release(self) -> None:
        if self.is_held:
            with contextlib.suppress(OSError):
                self._note.unlink()
        self.is_held = False
        self._held.close()

    def holder(self) -> str:
        """Returns a description of who holds the lock, from the note that the holder has left."""
        text = ""
        with contextlib.suppress(OSError), open(os.open(self._note, _AS_IT_IS), "rb") as file:
            text = (file.read(_LONGEST_NOTE) or b"").decode(errors="replace")
        return "".join(filter(str.isprintable, text)) or f"whoever holds {self._path}"


def _acquire(path: Path, release: contextlib.ExitStack) -> None:
    """Locks the file without waiting, and adds the steps that unlock it to `release`."""
    if sys.platform == "win32":
        release.enter_context(FileLock(path).acquire(blocking=False))
        return
    # filelock refuses another user's file in a sticky folder, and sharing those is the point.
    import fcntl

    with contextlib.suppress(FileExistsError), path.open("xb") as made:
        os.fchmod(made.fileno(), 0o666)
    # The file is opened for writing, because a lock on a network file system needs that.
    descriptor = os.open(path, os.O_RDWR | _AS_IT_IS)
    release.callback(os.close, descriptor)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    # Closing may not unlock the file, since a child that was forked meanwhile has the descriptor.
    release.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
