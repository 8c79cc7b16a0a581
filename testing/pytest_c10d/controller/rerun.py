"""The command that repeats a test."""

import shlex
import subprocess
import sys
from collections.abc import Sequence

import pytest

from ..marks.identity import key_of, path_of
from ..marks.options import SETTINGS, seed_of

RERUN_PREFIX = pytest.StashKey[Sequence[str]]()
"""The command that a front end is run by. Tests are then picked by name, not by path."""
CANNOT_BE_PICKED = pytest.StashKey[bool]()
"""Set on an item that is outside the selection, and so has no such command."""


def rerun_command(item: pytest.Item) -> str:
    config, settings = item.config, item.config.stash[SETTINGS]
    within_file = key_of(item)[1].partition("::")[2]
    if RERUN_PREFIX in config.stash:
        words = [*config.stash[RERUN_PREFIX], "--only", within_file]
    else:
        words = ["pytest", f"{path_of(item, config.invocation_params.dir)}::{within_file}"]
        words += [f"--c10d-backend={name}" for name in config.getoption("c10d_backend") or ()]
        if config.getoption("c10d_setup"):
            words.append(f"--c10d-setup={settings.setup}")
    for name in ("start", "isolation", "timeout", "diagnose", "max-ranks"):
        if given := config.getoption(f"c10d_{name.replace('-', '_')}"):
            words.append(f"--c10d-{name}={given}")
    words += ["--c10d-adopt"] * settings.adopt + ["--c10d-share-gpu"] * settings.share_gpu
    words += ["--c10d-torchrun-env"] * settings.torchrun_env
    words.append(f"--c10d-seed={seed_of(config)}")
    return as_typed(words)


def as_typed(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
