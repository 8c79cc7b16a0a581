"""Refuses ranked tests that would need a plugin which was given to `pytest.main` as an object.

Such an object cannot reach the ranks. Only a plugin that is given by its module's name can.
"""

import inspect

import pytest

from ..._compat import pytest_api
from ...errors import Misuse

# A plugin with none of these hooks only follows the run, as an editor's plugin does, so the ranks
# can do without it.
_HOOKS_THAT_SHAPE_A_TEST = (
    "pytest_runtest_protocol",
    "pytest_runtest_setup",
    "pytest_runtest_call",
    "pytest_runtest_teardown",
    "pytest_runtest_makereport",
    "pytest_pyfunc_call",
    "pytest_fixture_",
    "pytest_assertion_pass",
    "pytest_generate_tests",
    "pytest_pycollect_",
    "pytest_itemcollected",
    "pytest_collection_modifyitems",
)
_NEEDED = pytest.StashKey[list[str]]()


def check_none_is_needed(config: pytest.Config) -> None:
    """Raises `Misuse` if a plugin object has fixtures, or hooks that shape a test."""
    if _NEEDED not in config.stash:
        config.stash[_NEEDED] = [
            f"{_name(plugin)} has {' and '.join(parts)}"
            for plugin in _given(config)
            if (parts := _parts_in_a_test(config, plugin))
        ]
    if needed := config.stash[_NEEDED]:
        raise Misuse(
            "a plugin that was given to pytest.main as an object cannot reach the ranks, and "
            f"{'; '.join(sorted(needed))}. Put the plugin in a module and give that module's name, "
            "or register it in a conftest.py."
        )


def _given(config: pytest.Config) -> list[object]:
    """Returns the plugin objects given to `pytest.main`, and any that those have registered.

    A plugin counts as registered by a given object if both come from the same module.
    """
    given = [one for one in config.invocation_params.plugins or () if not isinstance(one, str)]
    homes = {_home(one) for one in given if not _home(one).startswith("pytest_c10d.")}
    return [
        plugin
        for plugin in config.pluginmanager.get_plugins()
        if _home(plugin) in homes
        and (not inspect.ismodule(plugin) or any(plugin is one for one in given))
    ]


def _parts_in_a_test(config: pytest.Config, plugin: object) -> list[str]:
    """Names the parts of a plugin that affect a test: "fixtures", and any such hooks."""
    hooks = [caller.name for caller in config.pluginmanager.get_hookcallers(plugin) or ()]
    fixtures = ["fixtures"] if pytest_api.has_fixtures(plugin) else []
    return [*fixtures, *(name for name in hooks if name.startswith(_HOOKS_THAT_SHAPE_A_TEST))]


def _home(plugin: object) -> str:
    return plugin.__name__ if inspect.ismodule(plugin) else getattr(plugin, "__module__", "")


def _name(plugin: object) -> str:
    return str(getattr(plugin, "__name__", type(plugin).__qualname__))
