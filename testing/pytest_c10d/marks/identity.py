"""The names by which the controller and its ranks recognise a test, and the check for a rank."""

import os

import pytest

from ..protocol.orders import TestKey

RANK_PLUGIN = "c10d-worker"
MADE_OF = pytest.StashKey[str]()
"""The name of the attribute from which a class or test was collected.

A plugin may give the collected node another name.
"""
_KEY = pytest.StashKey[TestKey]()


def key_of(item: pytest.Item) -> TestKey:
    """Returns the key by which all processes know a test: its file and its node id.

    The key is fixed at its first use, during collection, since xdist's loadgroup later changes node
    ids.
    """
    if _KEY not in item.stash:
        item.stash[_KEY] = (path_of(item, item.config.rootpath), item.nodeid)
    return item.stash[_KEY]


def path_of(item: pytest.Item, start: os.PathLike[str]) -> str:
    """Returns the path of a test's file, relative to `start` where that is possible."""
    try:
        return os.path.relpath(item.path, start)
    except ValueError:  # The file is on another Windows drive.
        return str(item.path)


def place_of(collector: pytest.Collector) -> tuple[str, str]:
    """Returns a name for a test module or class that does not depend on the paths collected.

    Modules or classes with the same names in different folders get the same result.
    """
    return collector.path.name, collector.name


def is_rank(config: pytest.Config) -> bool:
    """Tells whether this pytest process is a rank, and not the pytest that you started.

    Each rank is a pytest run of its own, so it repeats the hooks of your `conftest.py`. Call
    `is_rank(config)` in a hook that should act only once.
    """
    return config.pluginmanager.has_plugin(RANK_PLUGIN)
