"""Runs ranked tests under `torchrun -m pytest`, where one process leads and the rest follow."""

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
from ..launch.torchrun import handshake
from ..launch.torchrun.leader import Leader
from ..marks import marker
from ..marks.options import SETTINGS, chosen_options, seed_of
from ..session_state import finish_hooks
from .hooks import HOOKS
from .telling.rerun import as_typed

_REFUSED = "c10d_refused"
_NO_XDIST = (
    "-n cannot be used under torchrun with ranked tests, since its processes already supervise "
    "one rank each; drop -n, or run pytest without torchrun"
)


class TorchrunSession:
    """The plugin that makes a pytest process under torchrun the leader or a follower.

    It does so once collection shows that ranked tests are selected. Until then, and for good if
    none is selected, pytest runs as it would without this plugin.
    """

    def __init__(self, config: pytest.Config, launch: torchrun_env.TorchrunLaunch) -> None:
        self._config = config
        self._launch = launch
        self._is_first = launch.position.rank == 0
        self._leader: Leader | None = None
        self._follower: followers.Follower | None = None
        self._held_output = io.StringIO()
        self._terminal: Any = None
        self._is_refused = False
        self.has_stepped_back = False
        """Whether this process reports nothing, since the process of rank 0 reports for all."""

    def exit_status(self) -> int:
        """Returns the exit status of a process that has stepped back.

        A follower first waits until the leader's process has ended.
        """
        return self._follower.linger() if self._follower else 0

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        self._session = session
        if not (self._is_first or self._is_under_xdist):
            # The output is held back, since this process must print nothing if it is a follower.
            self._terminal = pytest_api.redirect_terminal(self._config, self._held_output)
            self._config.add_cleanup(self._release_output)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """Makes `-m ranks` also select the tests that ask for ranks only as they run."""
        asking = [item for item in items if marker.uses_ranks(item) and not marker.is_ranked(item)]
        mark = pytest.mark.ranks.mark
        for item in asking:
            item.own_markers.append(mark)
        try:
            return (yield)
        finally:
            for item in asking:
                item.own_markers.remove(mark)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Decides whether this process leads, follows, refuses the run, or is a plain pytest."""
        plain = [item for item in session.items if not marker.uses_ranks(item)]
        if len(plain) == len(session.items):
            self._release_output()
        elif self._is_under_xdist:
            session.items.clear()
            self._config.workeroutput[_REFUSED] = True  # type: ignore[attr-defined]
        elif plain and self._launch.size > 1 and not self._config.getoption("collectonly"):
            if self._is_first:
                raise pytest.UsageError(_both_kinds(self._config, plain))
            self._step_back()
        else:
            try:
                handshake.check_secret(self._launch)
                if self._is_first:
                    self._lead()
                else:
                    self._follow()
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

    def _lead(self) -> None:
        """Makes this process the leader, which runs the tests and reports for all processes."""
        config = self._config
        controller = self._config.stash[HOOKS].controller
        folder = controller.workspace_maker.new_folder()
        self._leader = leader = Leader(self._launch, config.stash[SETTINGS].start_timeout, folder)
        config.stash[torchrun_env.CLUSTER] = leader.cluster
        # A pytest that one of the tests starts is not part of this launch.
        run_id = os.environ.pop(torchrun_env.MARK, "")
        on_term = signal.signal(signal.SIGTERM, _end_with_a_report)

        def step_down() -> None:
            signal.signal(signal.SIGTERM, on_term)
            os.environ[torchrun_env.MARK] = run_id
            controller.pools.leader = None
            leader.close()

        config.add_cleanup(step_down)
        controller.pools.leader = leader
        leader.welcome(seed_of(config), chosen_options(config))

    def _follow(self) -> None:
        """Makes this process a follower, which starts ranks at the leader's request."""
        maker = self._config.stash[HOOKS].controller.workspace_maker
        self._follower = followers.Follower(self._config, self._launch, maker)
        self._step_back()
        self._follower.serve()

    def _step_back(self) -> None:
        """Silences this process, and leaves the session's end to the process of rank 0."""
        self.has_stepped_back = True
        self._terminal = None
        pytest_api.silence_terminal(self._config)
        finish_hooks.leave_the_end_to_others(self._config, finish_hooks.of(self._session))

    def _release_output(self) -> None:
        """Prints the output that was held back while this process might have become a follower."""
        terminal = self._terminal
        self._terminal = None
        if terminal:
            pytest_api.redirect_terminal(self._config, terminal)
            self._config.get_terminal_writer().write(self._held_output.getvalue(), flush=True)


def _both_kinds(config: pytest.Config, plain: list[pytest.Item]) -> str:
    """Returns the message that refuses a run with both ranked and unmarked tests."""
    chosen = config.getoption("markexpr")
    commands = (
        as_typed([*config.invocation_params.args, "-m", f"({chosen}) and {one}" if chosen else one])
        for one in ("ranks", "not ranks")
    )
    return (
        f"torchrun cannot run ranked tests together with {len(plain)} unmarked test(s), such as "
        f"{plain[0].nodeid}. Unmarked tests must run in every launched process, and ranked tests "
        "need those processes to supervise their ranks. Launch twice, with the same options for "
        "torchrun:" + "".join(f"\n  torchrun ... -m pytest {command}" for command in commands)
    )


def _end_with_a_report(number: int, frame: FrameType | None) -> None:
    """Turns torchrun's SIGTERM into an interrupt, so that pytest prints its results so far."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise KeyboardInterrupt(
        "torchrun is ending this launch, as it does when one of its processes is lost; "
        "these are the results so far"
    )
