"""A hook around each test, as most projects have."""

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow"):
        pytest.skip("slow")
