import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Generator
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

import pytest

from ... import gc_pause
from ..._compat import pytest_api
from ...launch.files import RankFiles
from ...marks import identity, marker
from ...marks.body import CollectedTests
from ...marks.options import SETTINGS
from ...protocol.orders import Invocation
from ...protocol.template import ANY_ENDING, Read
from ...session_state import finish_hooks
from .. import generators, import_hooks, variables, warmup
from ..service import Service

# Options that would make this process repeat, undo or wait for what the controller does.
_RESET: dict[str, Any] = {
    **dict.fromkeys(("basetemp", "debug", "htmlpath", "pastebin", "report_log", "xmlpath")),
    **dict.fromkeys(("cacheclear", "collectonly", "json_report", "trace", "usepdb"), False),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "looponfail", "distload"), False),
    **dict.fromkeys(("stepwise", "stepwise_reset", "stepwise_skip"), False),
    **dict.fromkeys(("capture", "dist"), "no"),
    **dict.fromkeys(("maxfail", "numprocesses"), 0),
    "log_file": os.devnull,
    "tx": [],
    # It would give every rank the same random numbers.
    "randomly_reset_seed": False,
}


class RankPlugin:
    """The plugin that turns a pytest run into a template or a rank, once it has collected."""

    __name__ = identity.RANK_PLUGIN
    _collected: CollectedTests

    def __init__(
        self, role: str, connection: "Connection[Any, Any]", run: Invocation, files: RankFiles
    ) -> None:
        self._role = role
        self._connection = connection
        self._invocation = run
        self._files = files
        self.has_served = self.may_exit_in_full = False
        self._read_at_load: dict[str, Read] = {}
        self._collecting = contextlib.ExitStack()
        if role == "template":
            self._collecting.enter_context(variables.watching(self._on_read))
            # The collector would not list the files and finalizers that a conftest has frozen.
            self._collecting.enter_context(
                variables.replacing(gc, "freeze", lambda _: lambda: None)
            )
        gc_pause.hide_pauses()
        # Collecting garbage is a sixth of the time that importing torch takes, and finds little.
        self._has_paused = gc_pause.pause()

    def _on_read(self, name: str, reader: FrameType) -> None:
        # A hook that loops over the variables is mostly one that writes them into a report.
        is_idle_loop = name == ANY_ENDING and not variables.is_loading(reader)
        if not (name in self._read_at_load or is_idle_loop or variables.is_by_torch(reader)):
            place = f"{reader.f_globals.get('__name__')} (line {reader.f_lineno})"
            run = self._invocation
            can_stop = run.environment is not None and run.only_imports is None
            self._read_at_load[name] = Read(place, variables.loaded(reader) if can_stop else None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        import_hooks.come_first()
        # pytest-cov starts here, and would erase what other ranks have measured.
        early_config.known_args_namespace.cov_append = True
        early_config.known_args_namespace.capture = "no"
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        for name, value in (*_RESET.items(), *self._invocation.options):
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        if self._invocation.xdist_input:
            pytest_api.become_a_worker(config, self._invocation.xdist_input)
        if reruns := config.pluginmanager.get_plugin("rerunfailures"):
            # Reruns are the controller's business, and its server thread would rule out fork.
            config.pluginmanager.unregister(reruns)
            config.addinivalue_line("markers", "flaky: rerun by the controller")
        if getattr(config.option, "hypothesis_seed", "") is None:
            # A fixed seed also turns the example database off.
            config.option.hypothesis_seed = str(self._invocation.seed)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        self._collected = CollectedTests(session)
        if (environment := self._invocation.environment) is not None:
            for name in ("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
                del os.environ[name]
            variables.apply(tuple(pair for pair in environment if pair[0].startswith("PYTEST_")))
        pytest_api.silence_terminal(session.config)
        pytest_api.move_base_temp(session.config, self._files.stem)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        if session.config.pluginmanager.has_plugin("randomly"):
            generators.take_back(self._invocation.load_seed)
        try:
            return (yield)
        finally:
            # Reports and caches are the controller's to write.
            self._finish_hooks = finish_hooks.of(session)
            finish_hooks.leave_the_end_to_others(session.config, self._finish_hooks)

    @pytest.hookimpl(specname="pytest_collection")
    def pytest_collection_left_to_ranks(self) -> bool | None:
        if self._invocation.only_imports is None:
            return None
        for name in self._invocation.only_imports:
            # Some entries of sys.modules are made by their parent, and cannot be imported.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        self._collected.is_on_demand = True
        return True

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.items[identity.key_of(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collected.problems[report.nodeid] = str(report.longrepr)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        """The controller keeps the time."""
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excrepr: object) -> None:
        """The terminal would tell of it, but is silenced."""
        print(excrepr, file=sys.stderr)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        print(excinfo.getrepr(style="short"), file=sys.stderr)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        config = session.config
        self._collecting.close()
        is_forked = self._role == "template"
        warmup.import_torch(traced=is_forked and config.stash[SETTINGS].diagnose)
        service = Service(self._collected, self._invocation, self._finish_hooks, is_forked)
        place: tuple[Connection[Any, Any], RankFiles] | None = self._connection, self._files
        if is_forked:
            from . import template  # Only POSIX can import it.

            if forks := self._forks(session):
                self._collected.work_out_cases()
            place = template.serve(
                self._connection,
                self._read_at_load,
                forks,
                for_programs=self._invocation.environment is not None,
            )
        gc_pause.freeze_and_resume(self._has_paused)
        if place:
            service.serve(*place)
        self.has_served, self.may_exit_in_full = True, service.may_exit_in_full
        # A launch of `run_ranks` does without these, and the hooks that finish go by them.
        os.environ.update(self._invocation.xdist_variables)
        return True

    def _forks(self, session: pytest.Session) -> int:
        """About how many tests will want fresh ranks."""
        if session.config.stash[SETTINGS].isolation not in (None, "process"):
            return 0
        workers = int(self._invocation.xdist_variables.get("PYTEST_XDIST_WORKER_COUNT", 1))
        return sum(map(marker.is_ranked, session.items)) // workers
