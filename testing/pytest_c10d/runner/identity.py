"""How the controller and its workers recognise a test, and each other."""

import inspect
import os

import pytest

from .records import TestKey

WORKER_PLUGIN = "c10d-worker"
_KEY = pytest.StashKey[TestKey]()


def key_of(item: pytest.Item) -> TestKey:
    """Fixed at first use, which is collection: xdist's loadgroup later changes node ids."""
    if _KEY not in item.stash:
        try:
            path = os.path.relpath(item.path, item.config.rootpath)
        except ValueError:  # On another Windows drive.
            path = str(item.path)
        item.stash[_KEY] = (path, item.nodeid)
    return item.stash[_KEY]


def is_rank(config: pytest.Config) -> bool:
    """Whether this pytest is a rank, or the template that ranks are forked from.

    Those repeat the run's conftest hooks. Ask this in a hook that should act only once.
    """
    return config.pluginmanager.has_plugin(WORKER_PLUGIN)


def is_foreign(config: pytest.Config, plugin: object) -> bool:
    """Whether a plugin comes with pytest or an installed package, and not with the tests."""
    installed = (module for module, _ in config.pluginmanager.list_plugin_distinfo())
    return _package(plugin) in {"_pytest", "pytest_c10d", *map(_package, installed)}


def _package(plugin: object) -> str:
    name = plugin.__name__ if inspect.ismodule(plugin) else plugin.__module__
    # A conftest.py may lie inside a package that also has an installed plugin.
    return name if name.endswith("conftest") else name.partition(".")[0]
