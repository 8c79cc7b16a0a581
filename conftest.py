import os

import pytest

from pytest_c10d import GLOO, expectations

pytest_plugins = ["pytester"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _is_exhaustive(item):
            item.add_marker("exhaustive")


def _is_exhaustive(item):
    if item.path.name == "test_reference_backend.py":
        # What stays shows that the tests which gloo fails can be passed.
        return not expectations.covering(item, GLOO)
    is_spawned = "[spawn" in item.name and hasattr(os, "fork")
    return is_spawned and item.path.name not in ("test_verdicts.py", "test_diagnosis.py")
