"""The pytest plugin: hook wiring only. It imports no torch."""

import pytest

from . import gates, marker, options
from . import world as worlds
from .runner.controller import Controller
from .runner.identity import WORKER_PLUGIN, key_of
from .runner.summary import Summary

pytest.register_assert_rewrite("pytest_c10d.common")


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.DESCRIPTION)
    for name, description in gates.DESCRIPTIONS.items():
        config.addinivalue_line("markers", f"{name}: {description}")
    config.stash[options.SETTINGS] = options.read(config)
    if not config.pluginmanager.has_plugin(WORKER_PLUGIN):
        config.pluginmanager.register(Controller(config), "c10d-controller")
        config.pluginmanager.register(Summary(config), "c10d-summary")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker.parametrize(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item: pytest.Item) -> None:
    key_of(item)


@pytest.fixture
def world(request: pytest.FixtureRequest) -> worlds.World:
    """This rank's `rank`, `size`, `device`, `backend`, `store` and `shared_dir`."""
    current = worlds.current()
    if current is None:
        pytest.fail(
            f"{request.node.nodeid}: the world fixture needs the ranks marker, "
            "as in @pytest.mark.ranks(2)",
            pytrace=False,
        )
    return current
