import sys

import pytest

from pytest_c10d import GLOO, expectations

pytest_plugins = ["pytester"]
# Each of their scenarios starts many ranks, and CI runs it with forked ones.
ALSO_FORKED = ("test_diagnosis.py", "test_launched.py", "test_leftovers.py")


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
        return item.name.startswith(("test_dtype", "test_reduce_op")) and "float32" not in item.name
    return item.path.name in ALSO_FORKED and "spawn" in item.name and sys.platform == "linux"
