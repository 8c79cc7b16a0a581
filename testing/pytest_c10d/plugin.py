"""The pytest plugin's hooks and fixtures, which only hand the work to other modules.

A run that uses no ranks imports little beyond this module.
"""

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

# `unpatched` saves the standard library's functions, so it must load before a conftest mocks them.
from . import unpatched  # noqa: F401
from ._compat import pytest_api
from .controller.hooks import HOOKS, Hooks
from .marks import gates, marker, options
from .marks.fingerprints import Fingerprinter
from .marks.identity import is_rank, key_of
from .report.summary import SUMMARY, Summary

if TYPE_CHECKING:
    from .rank.group.world import World
    from .run_ranks.fixture import RunRanks

_TORCHRUN = "c10d-torchrun"

pytest.register_assert_rewrite("pytest_c10d.common")


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Sets up adoption and pretend GPUs before any conftest loads.

    A conftest may start a pool of processes, or count the GPUs, as it loads. A rank stops being a
    watched process at this point.
    """
    if is_rank(early_config) and "PYTEST_C10D_WATCH" in os.environ:
        from .tracing import watched

        watched.stand_down()
    elif not is_rank(early_config) and options.asks_early_for(early_config, "adopt"):
        from .adopt import reaching

        reaching.of(early_config)
    if not is_rank(early_config) and options.asks_early_for(early_config, "pretend-gpus"):
        from .controller import pretending

        pretending.of(early_config).begin_for_all()


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    """Returns the exit status. Under torchrun, only the process of rank 0 reports errors."""

    def follower() -> Any:
        session = config.pluginmanager.get_plugin(_TORCHRUN)
        return session if getattr(session, "has_stepped_back", False) else None

    try:
        status = yield
    except pytest.UsageError:
        # A follower stays silent: rank 0 has the same arguments, and says what is wrong with them.
        if not follower():
            raise
    return follower().exit_status() if follower() else status


def pytest_configure(config: pytest.Config) -> None:
    """Registers the markers, reads the options, and adds the plugins that this process needs."""
    config.addinivalue_line("markers", marker.DESCRIPTION)
    for name, description in gates.DESCRIPTIONS.items():
        config.addinivalue_line("markers", f"{name}: {description}")
    settings = options.read(config)
    config.stash[options.SETTINGS] = settings
    register = config.pluginmanager.register
    reports = options.given(config, "report")
    if reports and not is_rank(config):
        from .report.plugin import configure

        configure(config, reports)
    register(Fingerprinter(), "c10d-fingerprinter")
    if is_rank(config):
        return
    if settings.adopt:
        from .adopt.plugin import Adoption

        register(Adoption())
    config.stash[HOOKS] = Hooks(config)
    register(config.stash[HOOKS], "c10d-hooks")
    config.stash[SUMMARY] = Summary(config)
    register(config.stash[SUMMARY], "c10d-summary")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        from .controller.torchrun import TorchrunSession
        from .launch import torchrun_env

        if launch := torchrun_env.launch():
            register(TorchrunSession(config, launch), _TORCHRUN)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Makes a test for each backend and world size of the function's `ranks` marker."""
    marker.parametrize(metafunc)


@pytest.hookimpl(wrapper=True, specname="pytest_generate_tests")
def pytest_generate_tests_last(metafunc: pytest.Metafunc) -> Generator[None]:
    """Applies the `ranks` marks of single parameters, once all other parametrization is done."""
    yield
    marker.follow_parameter_marks(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item: pytest.Item) -> None:
    # This fixes the test's key before any plugin can change its node id.
    key_of(item)
    if marker.is_testcase(item):
        # The marker lets `-m ranks` select every ranked test.
        item.add_marker("ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_keyboard_interrupt(excinfo: pytest.ExceptionInfo[BaseException]) -> None:
    pytest_api.drop_frames_with_no_line(excinfo)


@pytest.fixture
def world(request: pytest.FixtureRequest) -> "World":
    """Returns this rank's `World`, with its `rank`, `size`, `device`, `store` and more."""
    from .marks import shared
    from .rank.group import world as worlds

    current = worlds.current()
    if current is None:
        unmarked = "the world fixture needs the ranks marker, as in @pytest.mark.ranks(2)"
        why = shared.NO_WORLD if marker.is_ranked(request.node) else unmarked
        pytest.fail(f"{request.node.nodeid}: {why}", pytrace=False)
    return current


@pytest.fixture(scope="session")
def run_ranks(pytestconfig: pytest.Config) -> "RunRanks":
    """Returns a `RunRanks`, which runs a function, or with `.script` a file, on fresh ranks."""
    from .marks import shared
    from .run_ranks.fixture import RunRanks

    if is_rank(pytestconfig):
        pytest.fail(shared.NO_NESTING, pytrace=False)
    return RunRanks(pytestconfig)
