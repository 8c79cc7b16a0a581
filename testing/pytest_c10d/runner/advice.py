"""What a report tells the reader to do next."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence

import pytest

from ..options import SETTINGS
from .identity import key_of

NO_DEBUGGER = (
    "--pdb, --trace and breakpoint() cannot stop in a rank, which has no terminal. Instead use "
    "--showlocals, or -s to see each rank's prints live, or raise --c10d-timeout and attach a "
    "remote debugger such as debugpy to one rank."
)

RERUN_PREFIX = pytest.StashKey[Sequence[str]]()
"""The command that a front end is run by. Tests are then picked by name, not by path."""


def rerun_command(item: pytest.Item, seed: int) -> str:
    config, settings = item.config, item.config.stash[SETTINGS]
    within_file = key_of(item)[1].partition("::")[2]
    if RERUN_PREFIX in config.stash:
        words = [*config.stash[RERUN_PREFIX], "--only", within_file]
    else:
        words = ["pytest", f"{_relative(item)}::{within_file}"]
        words += [f"--c10d-backend={name}" for name in config.getoption("c10d_backend") or ()]
        if config.getoption("c10d_setup"):
            words.append(f"--c10d-setup={settings.setup}")
    for name in ("start", "isolation", "timeout", "diagnose", "max-ranks"):
        if given := config.getoption(f"c10d_{name.replace('-', '_')}"):
            words.append(f"--c10d-{name}={given}")
    words += ["--c10d-adopt"] * settings.adopt + ["--c10d-share-gpu"] * settings.share_gpu
    words.append(f"--c10d-seed={seed}")
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def _relative(item: pytest.Item) -> str:
    try:
        return os.path.relpath(item.path, item.config.invocation_params.dir)
    except ValueError:  # On another Windows drive.
        return str(item.path)
