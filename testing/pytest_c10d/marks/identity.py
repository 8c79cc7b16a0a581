"""How the controller and its ranks recognise a test, and each other."""

import os

import pytest

from ..protocol.orders import TestKey

RANK_PLUGIN = "c10d-worker"
MADE_OF = pytest.StashKey[str]()
"""On a class or test: the attribute that it was made of, whose name a plugin need not keep."""
_KEY = pytest.StashKey[TestKey]()


def key_of(item: pytest.Item) -> TestKey:
    """Fixed at first use, which is collection: xdist's loadgroup later changes node ids."""
    if _KEY not in item.stash:
        item.stash[_KEY] = (path_of(item, item.config.rootpath), item.nodeid)
    return item.stash[_KEY]


def path_of(item: pytest.Item, start: os.PathLike[str]) -> str:
    try:
        return os.path.relpath(item.path, start)
    except ValueError:  # On another Windows drive.
        return str(item.path)


def place_of(collector: pytest.Collector) -> tuple[str, str]:
    """Names a test module or class, whichever paths were collected. Namesakes may share that."""
    return collector.path.name, collector.name


def is_rank(config: pytest.Config) -> bool:
    """Tells whether this pytest is a rank.

    Ranks repeat the run's conftest hooks. Ask this in a hook that should act only once.
    """
    return config.pluginmanager.has_plugin(RANK_PLUGIN)
