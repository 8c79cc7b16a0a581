"""A bare test has no fixture but `world`, so only pytest's code would set it up or tear it down."""

import pytest

from .._compat import pytest_api, python_api

_PYTEST_AND_US = (pytest_api.PYTESTS_FOLDER, python_api.OUR_FOLDER)
_HOOKS = (
    *("runtest_setup", "runtest_teardown", "runtest_makereport"),
    *("fixture_setup", "fixture_post_finalizer"),
)


def is_bare(item: pytest.Function) -> bool:
    # A subclass, such as unittest's, has a setup of its own. `request` leads to any fixture.
    if type(item) is not pytest.Function or "request" in pytest_api.requested_names(item):
        return False
    has_no_others = all(_is_built_in(item, name) for name in item.fixturenames)
    return has_no_others and not pytest_api.has_hook_outside(_PYTEST_AND_US, item, *_HOOKS)


def _is_built_in(item: pytest.Function, name: str) -> bool:
    if not (definitions := pytest_api.fixture_definitions(item, name)):
        return name == "request"
    is_world = name == "world" and definitions[-1].func.__module__ == "pytest_c10d.plugin"
    return is_world or pytest_api.is_a_parameter(definitions[-1])
