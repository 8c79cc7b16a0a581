"""Loaded by name into every process of a command's run, xdist's workers included.

PYTEST_DONT_REWRITE: the command has imported it before pytest does, which would warn.
"""

import pytest

from ..controller.hooks import CONTROLLER
from ..controller.rerun import RERUN_PREFIX
from ..controller.torchrun import TORCHRUN
from ..launch.torchrun_env import is_follower
from ..marks.identity import is_rank
from ..marks.options import SETTINGS
from ..report import recorder
from .preflight import Preflight


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if is_rank(config):
        return
    settings = config.stash[SETTINGS]
    config.stash[RERUN_PREFIX] = command("check", " ".join(settings.backends), settings.setup)
    recorder.of(config)
    if not is_follower():
        config.pluginmanager.register(Preflight(config), "c10d-preflight")


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    config = session.config
    # Every command runs ranked tests. xdist's controller leaves that to its workers.
    runs_them = not (config.option.collectonly or config.pluginmanager.has_plugin("dsession"))
    if runs_them and CONTROLLER in config.stash and TORCHRUN not in config.stash:
        config.stash[CONTROLLER].warm_up()


def command(name: str, backend: str, setup: str | None) -> list[str]:
    return ["c10d-test", name, backend, *(["--setup", setup] if setup else [])]
