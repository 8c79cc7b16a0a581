"""Loaded by name into every process of a command's run, xdist's workers included.

PYTEST_DONT_REWRITE: the command has imported it before pytest does, which would warn.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import pytest

from ..controller.hooks import HOOKS
from ..controller.telling.rerun import FRONT_END, FrontEnd
from ..launch.torchrun_env import is_follower
from ..marks.identity import is_rank
from ..marks.options import SETTINGS
from ..report import recorder
from .preflight import Preflight
from .selection import Selection

LAST_OWN_ARGUMENT = "--import-mode=importlib"
"""What follows it among pytest's arguments is the user's."""


class Target(NamedTuple):
    """What a command has been told to test."""

    backend: str
    setup: str | None
    device: str | None
    pytest_args: Sequence[str] = ()

    def command(self, name: str) -> list[str]:
        setup = ["--setup", self.setup] if self.setup else []
        device = ["--device", self.device] if self.device else []
        return ["c10d-test", name, self.backend, *setup, *device]


def pytest_addoption(parser: pytest.Parser) -> None:
    """How the command's own options reach xdist's workers and the ranks."""
    parser.addoption("--command-device", help=argparse.SUPPRESS)
    parser.addoption("--command-quick", action="store_true", help=argparse.SUPPRESS)
    parser.addoption("--command-shard", nargs=2, type=int, help=argparse.SUPPRESS)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    option = config.option
    # Each command has its own way to say that a typed backend cannot run here.
    config.stash[SETTINGS] = settings = dataclasses.replace(
        config.stash[SETTINGS], typed_backends=(), device=option.command_device
    )
    if is_rank(config):
        return
    if settings.pretend_gpus and not _is_for_a_script(config):
        raise pytest.UsageError(
            "this command tests a real backend, so it takes no --pretend-gpus. "
            "Use that with `c10d-test run`, or with pytest"
        )
    args = config.invocation_params.args
    config.stash[FRONT_END] = FrontEnd(
        Target(" ".join(settings.backends), settings.setup, settings.device).command("check"),
        args[args.index(LAST_OWN_ARGUMENT) + 1 :],
    )
    recorder.of(config)
    if is_follower():
        return
    config.pluginmanager.register(Preflight(config), "c10d-preflight")
    if option.command_quick or option.command_shard:
        selection = Selection(config, option.command_quick, option.command_shard)
        config.pluginmanager.register(selection, "c10d-selection")


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    config = session.config
    # Every command but `run` runs ranked tests. xdist's controller leaves that to its workers.
    runs_them = not (config.option.collectonly or config.pluginmanager.has_plugin("dsession"))
    if runs_them and not (_is_for_a_script(config) or is_rank(config)):
        # The servers then import torch while this process does.
        config.stash[HOOKS].controller.warm_up()


def _is_for_a_script(config: pytest.Config) -> bool:
    return any(name.endswith("running.py") for name in config.args)
