import io
import os
import signal
from collections.abc import Generator
from types import FrameType
from typing import Any

import pytest

from .._compat import pytest_api
from ..errors import StartError
from ..launch import torchrun_env
from ..launch.torchrun import follower as followers
from ..launch.torchrun.leader import Leader
from ..marks import marker
from ..marks.identity import leave_reports_to_others
from ..marks.options import SETTINGS
from .hooks import CONTROLLER

_REFUSED = "c10d_refused"
_NO_XDIST = (
    "-n cannot be used under torchrun with ranked tests, since its processes already supervise "
    "one rank each; drop -n, or run pytest without torchrun"
)


class TorchrunSession:
    """Gives a pytest process under torchrun its part, once ranked tests are known to be selected.

    Until then, and for good if none is, pytest runs as it would without us.
    """

    def __init__(self, config: pytest.Config, launch: torchrun_env.Launch) -> None:
        self._config = config
        self._launch = launch
        self._is_first = launch.position.rank == 0
        self._leader: Leader | None = None
        self._follower: followers.Follower | None = None
        self._held_output = io.StringIO()
        self._terminal: Any = None
        self._is_refused = False
        self.has_stepped_back = False
        """Rank 0 speaks for this process, whose own exit status says nothing of the tests."""

    def exit_status(self) -> int:
        return self._follower.linger() if self._follower else 0

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None]:
        if not (self._is_first or self._is_under_xdist):
            # If this turns out to be a follower, it has nothing to say.
            self._terminal = pytest_api.redirect_terminal(self._config, self._held_output)
            self._config.add_cleanup(self._release_output)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not any(map(marker.uses_ranks, session.items)):
            self._release_output()
        elif self._is_under_xdist:
            session.items.clear()
            self._config.workeroutput[_REFUSED] = True  # type: ignore[attr-defined]
        else:
            try:
                (self._lead if self._is_first else self._follow)(session)
            except StartError as error:
                raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._is_refused |= _REFUSED in getattr(node, "workeroutput", ())

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtestloop")
    def pytest_runtestloop_under_xdist(self) -> Generator[None, object, object]:
        result = yield
        if self._is_refused and self._is_first:
            raise pytest.UsageError(_NO_XDIST)
        if self._is_refused:
            self._step_back()
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool | None:
        return self.has_stepped_back or None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        result = yield
        if self._leader and (lost := self._leader.lost()):
            item.session.shouldstop = f"lost {', '.join(lost)}; these are the results so far"
        return result

    @property
    def _is_under_xdist(self) -> bool:
        config = self._config
        return hasattr(config, "workerinput") or config.pluginmanager.has_plugin("dsession")

    def _lead(self, session: pytest.Session) -> None:
        config = self._config
        self._leader = leader = Leader(self._launch, config.stash[SETTINGS].start_timeout)
        config.stash[torchrun_env.CLUSTER] = leader.cluster
        # A pytest that one of the tests starts is not part of this launch.
        run_id = os.environ.pop(torchrun_env.MARK, "")
        on_term = signal.signal(signal.SIGTERM, _end_with_a_report)

        def step_down() -> None:
            signal.signal(signal.SIGTERM, on_term)
            os.environ[torchrun_env.MARK] = run_id
            config.stash[CONTROLLER].lead(None)
            leader.close()

        config.add_cleanup(step_down)
        config.stash[CONTROLLER].lead(leader)
        plain = sum(not marker.uses_ranks(item) for item in session.items)
        if plain and self._launch.size > 1:
            config.stash[CONTROLLER].note(
                f"{plain} test(s) with no ranks marker ran on rank 0 only. To run them in every "
                'launched process, launch them by themselves, as with -m "not ranks"'
            )

    def _follow(self, session: pytest.Session) -> None:
        maker = self._config.stash[CONTROLLER].workspace_maker
        self._follower = followers.connect(self._config, self._launch, maker)
        self._step_back()
        self._follower.serve()

    def _step_back(self) -> None:
        self.has_stepped_back, self._terminal = True, None
        pytest_api.silence_terminal(self._config)
        leave_reports_to_others(self._config)

    def _release_output(self) -> None:
        terminal, self._terminal = self._terminal, None
        if terminal:
            pytest_api.redirect_terminal(self._config, terminal)
            self._config.get_terminal_writer().write(self._held_output.getvalue(), flush=True)


TORCHRUN = pytest.StashKey[TorchrunSession]()


def _end_with_a_report(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise KeyboardInterrupt(
        "torchrun is ending this launch, as it does when one of its processes is lost; "
        "these are the results so far"
    )
