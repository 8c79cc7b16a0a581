import pytest

from pytest_c10d import GLOO, expectations

pytest_plugins = ["pytester"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _is_exhaustive(item):
            item.add_marker("exhaustive")


def _is_exhaustive(item):
    # What stays shows that the tests which gloo fails can be passed.
    return item.path.name == "test_reference_backend.py" and not expectations.covering(item, GLOO)
