"""Loaded by name into every process of a command's run, xdist's workers included.

PYTEST_DONT_REWRITE: the command has imported it before pytest does, which would warn.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import pytest

from ..controller.hooks import HOOKS
from ..controller.rerun import FRONT_END, FrontEnd
from ..launch.torchrun_env import is_follower
from ..marks.identity import is_rank
from ..marks.options import SETTINGS
from ..report import recorder
from .preflight import Preflight

LAST_OWN_ARGUMENT = "--import-mode=importlib"
"""What follows it among pytest's arguments is the user's."""


class Target(NamedTuple):
    """What a command has been told to test."""

    backend: str
    setup: str | None
    pytest_args: Sequence[str] = ()

    def command(self, name: str) -> list[str]:
        return ["c10d-test", name, self.backend, *(["--setup", self.setup] if self.setup else [])]


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if is_rank(config):
        return
    settings = config.stash[SETTINGS]
    # Each command has its own way to say that a backend cannot run here.
    config.stash[SETTINGS] = dataclasses.replace(settings, typed_backends=())
    args = config.invocation_params.args
    config.stash[FRONT_END] = FrontEnd(
        Target(" ".join(settings.backends), settings.setup).command("check"),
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
    if runs_them and not is_rank(config):
        # The templates then collect while this process does.
        config.stash[HOOKS].controller.warm_up()
