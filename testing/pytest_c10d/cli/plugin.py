"""Loaded by name into every process of a command's run, xdist's workers included.

PYTEST_DONT_REWRITE: the command has imported it before pytest does, which would warn.
"""

import pytest

from ..options import SETTINGS
from ..report import recorder
from ..report.plugin import is_follower
from ..runner.advice import RERUN_PREFIX
from ..runner.identity import WORKER_PLUGIN
from .preflight import Preflight


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin(WORKER_PLUGIN):
        return
    settings = config.stash[SETTINGS]
    config.stash[RERUN_PREFIX] = command("check", settings.backends[0], settings.setup)
    recorder.of(config)
    if not is_follower():
        config.pluginmanager.register(Preflight(config), "c10d-preflight")


def command(name: str, backend: str, setup: str | None) -> list[str]:
    return ["c10d-test", name, backend, *(["--setup", setup] if setup else [])]
