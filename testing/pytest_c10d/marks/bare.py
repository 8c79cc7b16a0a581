"""A bare test has no fixture but `world`, so only pytest's code would set it up or tear it down."""

import pytest

from .._compat import pytest_api

_HOOKS = ("runtest_setup", "runtest_teardown", "fixture_setup", "fixture_post_finalizer")


def is_bare(item: pytest.Function) -> bool:
    # A subclass, such as unittest's, has a setup of its own. `request` leads to any fixture.
    if type(item) is not pytest.Function or "request" in pytest_api.requested_names(item):
        return False
    others = (name for name in item.fixturenames if not _is_built_in(item, name))
    return next(others, None) is None and not pytest_api.has_foreign_hook(item, *_HOOKS)


def _is_built_in(item: pytest.Function, name: str) -> bool:
    if not (definitions := pytest_api.fixture_definitions(item, name)):
        return name == "request"
    is_world = name == "world" and definitions[-1].func.__module__ == "pytest_c10d.plugin"
    return is_world or pytest_api.is_a_parameter(definitions[-1])
