"""Tracks and undoes the changes to files of one launch, or of one run of a shaken test.

The ranks and pytest share a sandbox through its folder.
"""

import errno
import functools
import hashlib
import os
import shutil
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from .mirror import Mirror

if TYPE_CHECKING:
    from ...early.writes import Kind

_OVERWRITES = "it would overwrite {}"
_SEES = "it would read {}, which an earlier launch has written"
_DEVICES = ("/dev", "/proc", "/sys")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR")
_CACHE_NAMES = ("torchinductor_", "torchinductor-", ".triton", ".coverage", "site-packages")


class Sandbox:
    """A journal of what was at each path before its first change, so that changes can be undone.

    A sandbox made with `protects` refuses any change to a path that existed before. Its launch
    works in a mirror, where that refusal is no hindrance.
    """

    def __init__(self, folder: Path) -> None:
        """Opens the sandbox in `folder`, which must be directly inside the runner's own folder."""
        self.folder = folder = folder.resolve()
        self._journal = folder / "journal"
        self._mirror = Mirror(folder / "root")
        caches = [Path.home() / ".cache", *map(os.environ.get, _CACHE_VARIABLES), *_DEVICES]
        self._caches = [Path(one).resolve() for one in caches if one]

    @classmethod
    def make(cls, folder: Path, *, protects: bool = False) -> "Sandbox":
        """Creates a sandbox in a new folder."""
        (folder / "journal").mkdir(parents=True)
        if protects:
            (folder / "protects").touch()
        return cls(folder)

    def mirror(self, folder: Path) -> Path:
        """Returns the mirror's twin of `folder` to work in, or `folder` if mirroring fails."""
        try:
            return self._mirror.make(folder.resolve(), without=self.folder.parent)
        except OSError:
            # Windows lets few users make links.
            return folder

    def before(self, kind: "Kind", path: Path) -> None:
        """Prepares for a rank's change to a path, or for its read of an earlier launch's file.

        Raises PermissionError if the sandbox refuses the change or the read.
        """
        if kind == "read":
            if not self._is_left_alone(path.resolve()):
                self._refuse(_SEES, path)
            return
        # tempfile opens a folder, with an opener that makes a file in it.
        if kind in ("replace", "change") and path.exists() and not path.is_file():
            return
        is_mirrored = path.is_relative_to(self._mirror.root)
        if not is_mirrored and (kind == "log" or self._is_left_alone(path.resolve())):
            return
        with filelock.FileLock(self.folder / "lock"):
            if is_mirrored:
                self._mirror.detach(path, keeps_content=kind not in ("replace", "remove"))
            is_of_the_link = kind in ("remove", "move")
            path = path.parent.resolve() / path.name if is_of_the_link else path.resolve()
            is_there = os.path.lexists(path)
            if self._is_left_alone(path) or self._is_noted(path) or (is_there and kind == "make"):
                return
            if is_there and (self.folder / "protects").exists():
                self._refuse(_OVERWRITES, path)
            try:
                self._note(path)
            except OSError:
                self._refuse(_OVERWRITES, path)

    def variable(self, since: float, until: float) -> str:
        """Returns the value of the environment variable that tells a launch of this sandbox.

        Earlier launches ran between the times `since` and `until`.
        """
        # A file's modification time comes from a clock that lags, so `until` is moved back.
        return f"{since} {until - 0.02} {self.folder}"

    def refusal(self) -> str:
        """Returns what the sandbox kept a rank from doing, or "" if it refused nothing."""
        note = self.folder / "refusal"
        return os.fsdecode(note.read_bytes()) if note.exists() else ""

    def undo(self) -> None:
        """Puts back what was at each path, and removes the sandbox."""
        for path in self._paths():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
            if os.path.lexists(copy := self._entry(path).with_suffix(".copy")):
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(copy, path)
        shutil.rmtree(self.folder, ignore_errors=True)

    def set_aside(self) -> "Sandbox":
        """Undoes the changes, and returns a sandbox whose `undo` makes them again."""
        aside = Sandbox.make(self.folder.with_name(f"sandbox-{uuid.uuid4().hex}"))
        for path in self._paths():
            aside.before("move", path)
        self.undo()
        return aside

    def _is_left_alone(self, path: Path) -> bool:
        """Tells whether a path is ignored, as a cache, a device, a lock or a runner's file is."""
        runners = self.folder.parent
        if path.is_relative_to(runners):
            return not path.is_relative_to(runners / "tmp")
        is_named_so = any(part.startswith(_CACHE_NAMES) for part in path.parts)
        return is_named_so or path.suffix == ".lock" or any(map(path.is_relative_to, self._caches))

    def _is_noted(self, path: Path) -> bool:
        return any(self._entry(place).exists() for place in (path, *path.parents))

    def _note(self, path: Path) -> None:
        """Enters a path in the journal, with a copy of whatever is there now."""
        entry = self._entry(path)
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, entry.with_suffix(".copy"), symlinks=True)
        elif os.path.lexists(path):
            shutil.copy2(path, entry.with_suffix(".copy"), follow_symlinks=False)
        entry.write_bytes(os.fsencode(path))

    def _refuse(self, what: str, path: Path) -> None:
        refusal = what.format(path.resolve())
        (self.folder / "refusal").write_bytes(os.fsencode(refusal))
        raise PermissionError(errno.EACCES, f"pytest-c10d stopped this, since {refusal}")

    def _entry(self, path: Path) -> Path:
        return self._journal / f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.path"

    def _paths(self) -> list[Path]:
        """Returns the journal's paths, with each folder before the paths inside it.

        The entries of the paths inside are older, so undoing them must come last.
        """
        return sorted(Path(os.fsdecode(one.read_bytes())) for one in self._journal.glob("*.path"))


def before(folder: str, kind: "Kind", path: str) -> None:
    """Passes a change or a read that `early.writes` has seen to the sandbox in `folder`."""
    _at(folder).before(kind, Path(os.path.abspath(path)))


@functools.cache
def _at(folder: str) -> Sandbox:
    return Sandbox(Path(folder))
