"""A private view of the file system, made of links that are replaced before they are written."""

import collections
import contextlib
import os
import shutil
from pathlib import Path

_MOST_COPIES = 1000
_MOST_BYTES = 2**27


class Mirror:
    """A tree of links below `root`, in which each path of the file system has a twin.

    The twins are laid out like the originals, so relative paths lead where they would have.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    def make(self, folder: Path, without: Path) -> Path:
        """Builds the mirror, and returns the twin of the working folder `folder`.

        Files near that folder are copied at once, except for those in `without`.
        """
        twin = self.root / folder.relative_to(folder.anchor)
        _fill_with_links(self.root, Path(folder.anchor))
        self.detach(twin, keeps_content=True)
        self._copy_what_is_near(twin, without)
        return twin

    def detach(self, path: Path, *, keeps_content: bool) -> None:
        """Replaces each link on the way to a path with a folder of links, or with a copy."""
        for place in (*reversed(path.parents), path):
            if not self._is_a_link(place):
                continue
            original = place.readlink()
            draft = self.root.with_name("draft")
            if original.is_dir():
                _fill_with_links(draft, original)
            elif keeps_content and original.is_file():
                shutil.copy2(original, draft)
            else:
                draft.touch()
            place.unlink()
            draft.rename(place)

    def _is_a_link(self, place: Path) -> bool:
        """Tells whether `place` is a link that the mirror made, and not the program."""
        if not (place.is_relative_to(self.root) and place.is_symlink()):
            return False
        return place.readlink().parts[1:] == place.relative_to(self.root).parts

    def _copy_what_is_near(self, twin: Path, without: Path) -> None:
        """Replaces the links in and below `twin` with copies, as far as that is cheap.

        This protects the originals from writers that no hook reports, such as another program.
        """
        due = collections.deque(sorted(twin.iterdir()))
        room = _MOST_BYTES
        for _ in range(_MOST_COPIES):
            if not due:
                return
            place = due.popleft()
            original = place.readlink()
            with contextlib.suppress(OSError):
                if _is_code(original) or original == without:
                    continue
                if original.is_dir() and len(os.listdir(original)) <= _MOST_COPIES:
                    self.detach(place, keeps_content=True)
                    due += sorted(place.iterdir())
                elif original.is_file() and original.stat().st_size <= room:
                    room -= original.stat().st_size
                    self.detach(place, keeps_content=True)


def _is_code(path: Path) -> bool:
    """Tells whether a path is Python source, a virtual environment, a cache or a hidden file."""
    is_of_a_tool = path.name.startswith((".", "__pycache__")) or (path / "pyvenv.cfg").exists()
    return is_of_a_tool or path.suffix == ".py"


def _fill_with_links(folder: Path, original: Path) -> None:
    entries = list(original.iterdir())
    folder.mkdir()
    for entry in entries:
        os.symlink(entry, folder / entry.name, entry.is_dir())
