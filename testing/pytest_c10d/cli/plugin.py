"""Loaded by name into every process of a command's run, xdist's workers included.

PYTEST_DONT_REWRITE: the command has imported it before pytest does, which would warn.
"""

import dataclasses

import pytest

from ..controller.hooks import CONTROLLER
from ..controller.rerun import FRONT_END, FrontEnd
from ..controller.torchrun import TORCHRUN
from ..launch.torchrun_env import is_follower
from ..marks.identity import is_rank
from ..marks.options import SETTINGS
from ..report import recorder
from .preflight import Preflight

LAST_OWN_ARGUMENT = "--import-mode=importlib"
"""What follows it among pytest's arguments is the user's."""


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if is_rank(config):
        return
    settings = config.stash[SETTINGS]
    # Each command has its own way to say that a backend cannot run here.
    config.stash[SETTINGS] = dataclasses.replace(settings, typed_backends=())
    args = config.invocation_params.args
    config.stash[FRONT_END] = FrontEnd(
        command("check", " ".join(settings.backends), settings.setup),
        args[args.index(LAST_OWN_ARGUMENT) + 1 :],
    )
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
