"""The pytest plugin: hook wiring only. It imports no torch."""

from collections.abc import Generator

import pytest

from ._compat import pytest_api
from .adopt.plugin import Adoption
from .controller.hooks import CONTROLLER, Controller
from .controller.torchrun import TORCHRUN, TorchrunSession
from .launch import torchrun_env
from .marks import gates, marker, options, shared
from .marks.fingerprints import Fingerprinter
from .marks.identity import is_rank, key_of
from .rank import world as worlds
from .report import plugin as reports
from .report.summary import Summary
from .run_ranks.fixture import RunRanks

pytest.register_assert_rewrite("pytest_c10d.common")


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)
    reports.add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    try:
        status = yield
    except pytest.UsageError:
        # Rank 0 has the same arguments, and says what is wrong with them.
        if not (TORCHRUN in config.stash and config.stash[TORCHRUN].has_stepped_back):
            raise
    if TORCHRUN in config.stash and config.stash[TORCHRUN].has_stepped_back:
        return config.stash[TORCHRUN].exit_status()
    return status


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.DESCRIPTION)
    for name, description in gates.DESCRIPTIONS.items():
        config.addinivalue_line("markers", f"{name}: {description}")
    config.stash[options.SETTINGS] = options.read(config)
    reports.configure(config)
    config.pluginmanager.register(Fingerprinter(), "c10d-fingerprinter")
    if is_rank(config):
        return
    if config.stash[options.SETTINGS].adopt:
        config.pluginmanager.register(Adoption())
    config.stash[CONTROLLER] = Controller(config)
    config.pluginmanager.register(config.stash[CONTROLLER], "c10d-controller")
    config.pluginmanager.register(Summary(config), "c10d-summary")
    if launch := torchrun_env.launch():
        config.stash[TORCHRUN] = TorchrunSession(config, launch)
        config.pluginmanager.register(config.stash[TORCHRUN], "c10d-torchrun")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker.parametrize(metafunc)


@pytest.hookimpl(wrapper=True, specname="pytest_generate_tests")
def pytest_generate_tests_last(metafunc: pytest.Metafunc) -> Generator[None]:
    yield
    marker.follow_parameter_marks(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item: pytest.Item) -> None:
    key_of(item)
    if marker.is_testcase(item):
        # So that -m can tell all ranked tests from the rest.
        item.add_marker("ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_keyboard_interrupt(excinfo: pytest.ExceptionInfo[BaseException]) -> None:
    pytest_api.drop_frames_with_no_line(excinfo)


@pytest.fixture
def world(request: pytest.FixtureRequest) -> worlds.World:
    """This rank's `rank`, `size`, `device`, `backend`, `store` and `shared_dir`."""
    current = worlds.current()
    if current is None and marker.is_ranked(request.node):
        pytest.fail(f"{request.node.nodeid}: {shared.NO_WORLD}", pytrace=False)
    if current is None:
        pytest.fail(
            f"{request.node.nodeid}: the world fixture needs the ranks marker, "
            "as in @pytest.mark.ranks(2)",
            pytrace=False,
        )
    return current


@pytest.fixture(scope="session")
def run_ranks(pytestconfig: pytest.Config) -> RunRanks:
    """Runs a function, or with `.script` a file, on fresh ranks."""
    if is_rank(pytestconfig):
        pytest.fail(shared.NO_NESTING, pytrace=False)
    return RunRanks(pytestconfig)
