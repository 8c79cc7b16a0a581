"""The pytest plugin: hook wiring only. It imports no torch."""

import pytest

from . import _pytest_private, adopt, gates, marker, options, torchrun
from . import world as worlds
from .report import plugin as reports
from .runner.cluster.session import TorchrunSession
from .runner.controller import CONTROLLER, Controller
from .runner.identity import WORKER_PLUGIN, key_of
from .runner.summary import Summary

pytest.register_assert_rewrite("pytest_c10d.common")


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    options.add(parser)
    reports.add_options(parser)
    if launch := torchrun.launch():
        pluginmanager.register(TorchrunSession(launch), "c10d-torchrun")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.DESCRIPTION)
    for name, description in gates.DESCRIPTIONS.items():
        config.addinivalue_line("markers", f"{name}: {description}")
    config.stash[options.SETTINGS] = options.read(config)
    reports.configure(config)
    is_worker = config.pluginmanager.has_plugin(WORKER_PLUGIN)
    if config.stash[options.SETTINGS].adopt:
        config.pluginmanager.register(adopt.AdoptedRank() if is_worker else adopt.Adoption())
    if not is_worker:
        config.stash[CONTROLLER] = Controller(config)
        config.pluginmanager.register(config.stash[CONTROLLER], "c10d-controller")
        config.pluginmanager.register(Summary(config), "c10d-summary")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker.parametrize(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item: pytest.Item) -> None:
    key_of(item)


@pytest.hookimpl(tryfirst=True)
def pytest_keyboard_interrupt(excinfo: pytest.ExceptionInfo[BaseException]) -> None:
    _pytest_private.drop_frames_with_no_line(excinfo)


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
