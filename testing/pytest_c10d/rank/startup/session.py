"""Turns a pytest run into a rank."""

import os
import sys
from collections.abc import Generator
from multiprocessing.connection import Connection
from typing import Any

import pytest

from ..._compat import patches, pytest_api
from ...early import generators, import_hooks
from ...marks import identity
from ...marks.body import CollectedTests
from ...protocol.orders import Invocation
from ...session_state.sender import Sender
from .. import ending, variables
from ..control.service import Service
from .selection import Selector
from .slow_imports import SlowImports

# A rank resets these options, which would have it repeat, undo or wait for the controller's work.
_RESET: dict[str, Any] = {
    **dict.fromkeys(("basetemp", "debug", "htmlpath", "pastebin", "report_log", "xmlpath")),
    **dict.fromkeys(("cacheclear", "collectonly", "json_report", "trace", "usepdb"), False),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "looponfail", "distload"), False),
    **dict.fromkeys(("stepwise", "stepwise_reset", "stepwise_skip"), False),
    **dict.fromkeys(("capture", "dist"), "no"),
    **dict.fromkeys(("maxfail", "numprocesses"), 0),
    "log_file": os.devnull,
    "tx": [],
    # pytest-randomly would otherwise give every rank the same random numbers.
    "randomly_reset_seed": False,
}
_FOR_A_BARE_START = (
    ("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1"),
    ("PYTEST_ADDOPTS", None),
    ("PYTEST_PLUGINS", None),
)


class RankPlugin:
    """The plugin that lets pytest start and collect as usual, and then serves the controller.

    The `Service` takes the place of pytest's test loop.
    """

    __name__ = identity.RANK_PLUGIN
    _collected: CollectedTests
    _sender: Sender
    _service: Service | None = None

    def __init__(
        self, connection: "Connection[Any, Any]", run: Invocation, is_forked: bool
    ) -> None:
        self._connection = connection
        self._run = run
        self._is_a_fresh_fork = is_forked and run.seat.kind == "fresh"
        if self._is_a_fresh_fork and not run.seat.session:
            ending.leave_out_the_servers_destructors()
        self.problems: list[str] = []
        """The errors of this rank's own pytest run, which its silenced terminal does not show."""
        changes = _FOR_A_BARE_START if run.seat.session else ()
        self._once_started = tuple((name, os.environ.get(name)) for name, _ in changes)
        variables.apply(changes)
        pytest_api.accept_imported_plugins()

    def end(self, status: int) -> None:
        """Sends the last report and ends the process. Call it once pytest has returned.

        If the rank never got as far as the order to exit, it prints the problems and returns.
        """
        if self._service and self._service.has_left:
            if status and not self.problems:
                self.problems.append(f"a hook ended its session with the exit status {int(status)}")
            self._service.end("\n".join(self.problems), self._sender.take_last())
        print(*self.problems, sep="\n", file=sys.stderr)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        import_hooks.come_first()
        self._slow_imports = SlowImports(early_config.rootpath)
        if self._is_a_fresh_fork:
            sys.meta_path.insert(0, self._slow_imports)
        # pytest-cov starts here, and would erase what other ranks have measured.
        early_config.known_args_namespace.cov_append = True
        early_config.known_args_namespace.capture = "no"
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        for name, value in (*_RESET.items(), *self._run.options):
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        if self._run.xdist_input:
            pytest_api.become_a_worker(config, self._run.xdist_input)
        if reruns := config.pluginmanager.get_plugin("rerunfailures"):
            # Reruns are the controller's business.
            config.pluginmanager.unregister(reruns)
            config.addinivalue_line("markers", "flaky: rerun by the controller")
        if getattr(config.option, "hypothesis_seed", "") is None:
            # Setting the option would make Hypothesis's plugin import Hypothesis in every rank.
            import_hooks.when_imported("hypothesis.core", self._seed_hypothesis)
        config.pluginmanager.register(Selector(self._run.seat.only))
        return (yield)

    def _seed_hypothesis(self, core: Any) -> None:
        """Makes all ranks draw the same examples. A fixed seed also turns the database off."""
        core.global_force_seed = self._run.seed

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        self._collected = CollectedTests(session)
        variables.apply(self._once_started)
        pytest_api.silence_terminal(session.config)
        pytest_api.move_base_temp(session.config, self._run.stem)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        if session.config.pluginmanager.has_plugin("randomly"):
            # pytest-randomly has given the global generators the same seed in every process.
            generators.seed(self._run.load_seed)
        try:
            return (yield)
        finally:
            self._sender = Sender(session)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.add(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collected.problems[report.nodeid] = str(report.longrepr)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        """Keeps pytest-timeout from setting a timer, since the controller keeps the deadline."""
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excrepr: object) -> None:
        self.problems.append(str(excrepr))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.problems.append(str(excinfo.getrepr(style="short")))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        """Serves the controller's orders, in place of running the collected tests."""
        import torch.distributed as dist

        if dist.is_available():
            patches.keep_gloo_on_loopback()
        self._service = Service(
            self._collected, self._run, self._sender, lambda: tuple(self._slow_imports.found)
        )
        self._service.serve(self._connection, may_skip_torch=self._is_a_fresh_fork)
        # A launch of `run_ranks` removes xdist's variables, but the session's last hooks read them.
        os.environ.update(self._run.xdist_variables)
        # The tests are the controller's to count, so any status but 0 is a hook's doing.
        session.testsfailed = 0
        session.testscollected = session.testscollected or 1
        return True
