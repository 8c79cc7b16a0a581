"""The controller's side of pretend GPUs.

It asks for pretend GPUs, labels the results of the tests that had them, and turns a result into a
skip if the test needed a real GPU.
"""

import dataclasses
import os
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

from ..early.script import PRETEND, pretend_if_asked
from ..marks.marker import Case
from ..protocol import pretence
from ..protocol.remarks import remark
from ..protocol.text import cut
from ..unpatched import unpatched
from ..watching.reaching import path_with_the_site

_NAME = "c10d-pretending"


class Pretending:
    """The plugin that is registered when some test of the run has pretend GPUs."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        descriptor, path = tempfile.mkstemp(prefix="c10d-refusals-")
        os.close(descriptor)
        self._refusals = Path(path)
        config.add_cleanup(lambda: self._refusals.unlink(missing_ok=True))
        self._is_for_all = False
        self._tests: dict[str, bool] = {}
        """By node id, whether a test that has launched ranks has had pretend GPUs."""

    def begin_for_all(self) -> None:
        """Gives pretend GPUs to this process and to all the processes that it starts.

        This process needs them too, since gates and unranked tests look for GPUs here.
        """
        self._is_for_all = True
        changes = pytest.MonkeyPatch()
        changes.setenv(PRETEND, self._machine(pretence.GPUS_OF_A_WHOLE_MACHINE))
        changes.setenv("PYTHONPATH", path_with_the_site(os.environ))
        self._config.add_cleanup(changes.undo)
        pretend_if_asked()

    def give(self, item: pytest.Item, case: Case, gpus: int) -> Case:
        """Returns the case with the variable that turns its ranks' pretend GPUs on or off."""
        self._tests[item.nodeid] = bool(self._tests.get(item.nodeid) or case.pretend_gpus)
        machine = self._machine(gpus) if case.pretend_gpus else ""
        return dataclasses.replace(case, env={**case.env, PRETEND: machine})

    # The report must be changed before any other plugin counts it or sends it on.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        is_from_a_worker = hasattr(report, "node")
        if self._tests.get(report.nodeid, self._is_for_all) and not is_from_a_worker:
            remark(report, pretend_gpus=True)
            report.user_properties = [*report.user_properties, ("gpus", "pretend")]
            self._withhold_if_refused(report)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> Generator[None]:
        if self._is_for_all:
            self._withhold_if_refused(report)
        return (yield)

    def _withhold_if_refused(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        """Turns the report into a skip if the test has met a limit of pretend GPUs."""
        with unpatched():
            refused = self._refusals.read_text("utf-8").partition("\n")[0]
            if refused:
                self._refusals.write_text("")
        has_failed = report.failed or hasattr(report, "wasxfail")
        error = pretence.limit_behind(report.longreprtext) if has_failed else None
        if refused or error:
            from .telling import reporting

            why = f"{pretence.CANNOT} {refused}" if refused else f"it needs a real GPU: {error}"
            reporting.withhold(report, cut(why, 300))

    def _machine(self, gpus: int) -> str:
        """Returns the value of the variable that asks for at least this many pretend GPUs."""
        # The pretend machine must have every GPU that the user's CUDA_VISIBLE_DEVICES names.
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
        count = max([gpus, *(int(name) + 1 for name in listed if name.isdecimal())])
        return str(pretence.Machine(count, str(self._refusals)))


def of(config: pytest.Config) -> Pretending:
    """Returns the run's `Pretending` plugin, which is registered on first use."""
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(Pretending(config), _NAME)
    plugin: Pretending = config.pluginmanager.getplugin(_NAME)
    return plugin
