"""Gives a pytest process under torchrun its part: leader or follower."""

import os
import signal
from collections.abc import Generator
from types import FrameType

import pytest

from ... import options, torchrun
from ...errors import StartError
from .follower import follow
from .leader import Leader

LEADER = pytest.StashKey[Leader]()


class TorchrunSession:
    def __init__(self, launch: torchrun.Launch) -> None:
        self._launch = launch

    @pytest.hookimpl(tryfirst=True, specname="pytest_cmdline_main")
    def pytest_cmdline_main_follow(self, config: pytest.Config) -> int | None:
        """A follower never configures pytest, so no plugin writes a second report."""
        return None if self._launch.seat.rank == 0 else follow(config, self._launch)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        if self._launch.seat.rank != 0:
            return (yield)
        try:
            leader = Leader(self._launch, options.read(config).start_timeout)
        except StartError as error:
            raise pytest.UsageError(str(error)) from None
        config.stash[LEADER], config.stash[torchrun.CLUSTER] = leader, leader.cluster
        # A pytest that one of the tests starts is not part of this launch.
        run_id = os.environ.pop(torchrun.MARK)
        on_term = signal.signal(signal.SIGTERM, _end_with_a_report)
        try:
            if config.getoption("numprocesses", None) or config.getoption("tx", None):
                raise pytest.UsageError(
                    "-n cannot be used under torchrun, whose processes already supervise one "
                    "rank each; drop -n, or run pytest without torchrun"
                )
            return (yield)
        finally:
            signal.signal(signal.SIGTERM, on_term)
            os.environ[torchrun.MARK] = run_id
            leader.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        result = yield
        if lost := item.config.stash[LEADER].lost():
            item.session.shouldstop = f"lost {', '.join(lost)}; these are the results so far"
        return result


def _end_with_a_report(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise KeyboardInterrupt(
        "torchrun is ending this launch, as it does when one of its processes is lost; "
        "these are the results so far"
    )
