"""Reads and writes report files. A name's extension picks the format, and writing is atomic."""

import importlib
import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path

from ..errors import Misuse
from . import as_json
from .records import Run

# The modules are named and not imported, so that jinja2 is imported only for an HTML report.
_FORMATS = {".json": "as_json", ".html": "as_html", ".md": "as_markdown", ".xml": "as_xml"}
# A comma separates names only after an extension, since a file's name may hold a comma.
_SEPARATOR = re.compile(r"(?:(?<=\.json)|(?<=\.html)|(?<=\.md)|(?<=\.xml)),\s*", re.IGNORECASE)


def paths_in(texts: Iterable[str], base: Path = Path()) -> list[Path]:
    """Returns the paths that were typed, singly or with commas between them, each path once."""
    names = (name for text in texts for name in _SEPARATOR.split(text) if name)
    return list(dict.fromkeys(base / os.path.expanduser(name) for name in names))


def read(path: Path) -> Run:
    """Returns the run in a JSON report, and raises `Misuse` if the file is no such report."""
    try:
        return as_json.parse(path.read_bytes())
    except OSError as error:
        raise Misuse(f"cannot read the report {path}: {error.strerror or error}") from None
    except (ValueError, RecursionError) as error:
        raise Misuse(f"{path} is not a JSON report of pytest-c10d: {error}") from None


def check_writable(path: Path) -> None:
    """Raises `Misuse` if a report cannot be written there, so that the user learns it early.

    This check comes before the tests run.
    """
    if path.suffix.lower() not in _FORMATS:
        raise _cannot_write(path, f"its name must end in one of {', '.join(_FORMATS)}")
    try:
        if path.exists() and not path.is_file():
            raise _cannot_write(path, "it is a folder" if path.is_dir() else "it is no plain file")
        if not path.parent.is_dir():
            raise _cannot_write(path, f"there is no folder {path.parent}")
        trial = _beside(path.resolve())
        trial.touch(exist_ok=False)
        trial.unlink()
    except OSError as error:
        raise _cannot_write(path, error.strerror or error) from None


def write(path: Path, run: Run) -> None:
    """Writes the report in the format that the path's extension names, whole or not at all."""
    text = importlib.import_module(f".{_FORMATS[path.suffix.lower()]}", __package__).render(run)
    # The path is resolved, so that a symbolic link is written through and not replaced.
    target = path.resolve()
    partial = _beside(target)
    try:
        try:
            partial.write_text(text, encoding="utf-8")
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise _cannot_write(path, error.strerror or error) from None


def _beside(path: Path) -> Path:
    """Returns a new name for a temporary file in the same folder as `path`."""
    return path.with_name(f".c10d-{uuid.uuid4().hex}.tmp")


def _cannot_write(path: Path, why: object) -> Misuse:
    return Misuse(f"cannot write the report {path}: {why}")
