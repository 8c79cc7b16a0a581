"""The pytest plugin behind every `c10d-test` command.

It is loaded by name into every process of the command's run, xdist's workers included.

PYTEST_DONT_REWRITE: the command imports this module before pytest does, and pytest would otherwise
warn about that.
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
"""The last argument that a command itself passes to pytest. All later ones are the user's."""


class Target(NamedTuple):
    """What a command has been told to test, and the arguments that it passes on to pytest."""

    backend: str
    setup: str | None
    device: str | None
    pytest_args: Sequence[str] = ()

    def command(self, name: str) -> list[str]:
        """Returns the words of the command line that runs the command `name` on this target."""
        setup = ["--setup", self.setup] if self.setup else []
        device = ["--device", self.device] if self.device else []
        return ["c10d-test", name, self.backend, *setup, *device]


def pytest_addoption(parser: pytest.Parser) -> None:
    """Adds hidden options that carry the command's own options to xdist's workers and the ranks."""
    parser.addoption("--command-device", help=argparse.SUPPRESS)
    parser.addoption("--command-quick", action="store_true", help=argparse.SUPPRESS)
    parser.addoption("--command-shard", nargs=2, type=int, help=argparse.SUPPRESS)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    """Adjusts the settings for a command, and registers the plugins that the command needs."""
    option = config.option
    # `typed_backends` is cleared, because each command has its own way to say that the backend
    # named on its command line cannot run here.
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
    """Starts the fork servers before collection, if this process will run tests on ranks."""
    config = session.config
    # Every command but `run` runs ranked tests. xdist's controller leaves that to its workers.
    runs_them = not (config.option.collectonly or config.pluginmanager.has_plugin("dsession"))
    if runs_them and not (_is_for_a_script(config) or is_rank(config)):
        # The fork servers then import torch at the same time as this process does.
        config.stash[HOOKS].controller.warm_up()


def _is_for_a_script(config: pytest.Config) -> bool:
    """Tells whether the command is `c10d-test run`."""
    return any(name.endswith("running.py") for name in config.args)
