"""Starts the backend before the first test, so that a backend that cannot start fails only once."""

from collections.abc import Generator
from dataclasses import asdict, replace
from typing import Any

import pytest

from .._compat import pytest_api
from ..controller.hooks import HOOKS
from ..controller.telling import rerun
from ..marks import marker
from ..marks.options import SETTINGS
from ..protocol.remarks import remarks_of
from ..report import folding, recorder
from ..report.records import Result

AREA = "start"
_TEST = "test_backend_starts"
_SECONDS = 20
_FOR_CONTROLLER = "c10d_preflight"


class Preflight:
    """The plugin that runs a start-up test first. That test is neither selected nor counted.

    Each of xdist's workers runs the test, because a worker that was told to stop would finish its
    queue first.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._items: list[pytest.Item] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """Takes the cases of the start-up test out of the items, before any are deselected."""
        self._items = [item for item in items if getattr(item, "originalname", "") == _TEST]
        items[:] = [item for item in items if item not in self._items]
        for item in self._items:
            item.stash[rerun.CANNOT_BE_PICKED] = True
            item.add_marker(
                pytest.mark.ranks(
                    timeout=self._config.stash[SETTINGS].timeout or _SECONDS, shake=False
                )
            )
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        """Runs the start-up test before the first item, and stops the session if it fails."""
        pending = self._items
        self._items = []
        started = set()
        for trial in pending:
            backend = marker.backend_of(trial) if isinstance(trial, pytest.Function) else None
            result = None if backend in started else self._run(trial, item)
            if result and result.outcome == "failed":
                item.session.shouldfail = self._fail(result)
                return True
            if result and result.outcome == "passed":
                started.add(backend)
        return None

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Records in xdist's controller that a worker's start-up test has failed."""
        if fields := getattr(node, "workeroutput", {}).get(_FOR_CONTROLLER):
            self._fail(Result(**fields))

    def _run(self, trial: pytest.Item, following: pytest.Item) -> Result | None:
        """Runs the phases of one case of the start-up test, without logging their reports."""
        reports = [pytest_api.run_phase(trial, "setup")]
        if reports[0].passed:
            reports.append(pytest_api.run_phase(trial, "call"))
        goes_on = not any(report.failed for report in reports)
        reports.append(
            pytest_api.run_phase(trial, "teardown", nextitem=following if goes_on else None)
        )
        # These reports are never logged, so the next test's report has to carry their notes.
        for report in reports:
            for note in remarks_of(report).get("notes", ()):
                self._config.stash[HOOKS].controller.pools.notes.append(note)
        result = folding.fold(reports)
        misuse = next(filter(None, (remarks_of(one).get("misuse", "") for one in reports)), "")
        # The message of a misuse explains the failure in full, whichever rank raised it.
        return replace(result, message=misuse, detail=misuse) if result and misuse else result

    def _fail(self, result: Result) -> str:
        """Records that the backend could not start, and returns the reason to stop the run."""
        result = replace(result, area=AREA)
        why = f"{result.backend or 'the backend'} cannot be checked"
        recorder.of(self._config).stop(why, result)
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_FOR_CONTROLLER] = asdict(result)
        return why
