"""Paths that torch's FileStore can open."""

import ctypes
import os
import sys
from pathlib import Path


def for_file_store(folder: Path) -> Path:
    """Another name for an existing folder. On Windows, FileStore opens only ASCII paths."""
    if sys.platform == "win32" and not str(folder).isascii():
        buffer = ctypes.create_unicode_buffer(32768)
        ctypes.windll.kernel32.GetShortPathNameW(str(folder), buffer, len(buffer))
        if buffer.value and buffer.value.isascii():
            return Path(buffer.value)
        if folder.drive == Path.cwd().drive and os.path.relpath(folder).isascii():
            return Path(os.path.relpath(folder))
        raise OSError(
            f"torch's FileStore cannot open {folder}, which is not ASCII and has no short name; "
            "choose another folder with --basetemp"
        )
    return folder
