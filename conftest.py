import sys

import pytest

from pytest_c10d import GLOO
from pytest_c10d.marks import expectations

pytest_plugins = ["pytester"]
# Spawned ranks take seconds to start, so CI runs the other files' scenarios with forked ones only.
BOTH_STARTS = "test_verdicts.py"
# They repeat calls in orders that other tests have too.
REPETITIVE = ("test_long_sequence", "test_calls_leak_nothing")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _is_exhaustive(item):
            item.add_marker("exhaustive")


def _is_exhaustive(item):
    if item.path.name == "test_reference_backend.py":
        # What stays shows that the tests which gloo fails can be passed.
        return not expectations.covering(item, GLOO)
    if item.path.name == "test_under_nccl_rules.py":
        # The support tables repeat one order of calls for each dtype and reduce op.
        is_table = item.name.startswith(("test_dtype", "test_reduce_op"))
        return (is_table and "float32" not in item.name) or item.name.startswith(REPETITIVE)
    is_spawned = hasattr(item, "callspec") and item.callspec.params.get("start") == "spawn"
    return is_spawned and item.path.name != BOTH_STARTS and sys.platform == "linux"
