"""How the controller and its workers recognise a test, and each other."""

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
