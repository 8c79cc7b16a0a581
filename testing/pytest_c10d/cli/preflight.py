"""Starts the backend once before the first test, so that one that cannot start fails once."""

import dataclasses
from collections.abc import Generator
from typing import Any, Literal

import pytest

from .. import marker
from ..errors import Misuse
from ..options import SETTINGS
from ..report import folding, recorder
from ..report.records import Result

TEST = "test_backend_starts"
_SECONDS = 20
_MISUSE = f"{Misuse.__module__}.{Misuse.__name__}: "
_FOR_CONTROLLER = "c10d_preflight"


class Preflight:
    """Its test is collected with the rest, but is outside the selection and the counts.

    Each of xdist's workers runs it, since one that was told to stop would finish its queue first.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._items: list[pytest.Item] = []
        self._notes: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        self._items = [item for item in items if item.name.partition("[")[0] == TEST]
        items[:] = [item for item in items if item not in self._items]
        for item in self._items:
            item.add_marker(
                pytest.mark.ranks(timeout=self._config.stash[SETTINGS].timeout or _SECONDS)
            )
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        pending, self._items = self._items, []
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

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Hands on what the runner noted in the preflight's reports, which nobody hears of."""
        report = yield
        if self._notes:
            report.c10d_notes = [*self._notes, *getattr(report, "c10d_notes", ())]  # type: ignore[attr-defined]
            self._notes = []
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if fields := getattr(node, "workeroutput", {}).get(_FOR_CONTROLLER):
            self._fail(Result(**fields))

    def _run(self, trial: pytest.Item, following: pytest.Item) -> Result | None:
        reports = [_phase(trial, "setup")]
        if reports[0].passed:
            reports.append(_phase(trial, "call"))
        goes_on = not any(report.failed for report in reports)
        reports.append(_phase(trial, "teardown", nextitem=following if goes_on else None))
        self._notes = [note for report in reports for note in getattr(report, "c10d_notes", ())]
        return folding.fold(reports)

    def _fail(self, result: Result) -> str:
        # No selection can pick this test, and the same command runs it again anyway.
        lines = (result.detail or "").splitlines()
        detail = "\n".join(line for line in lines if not line.startswith("Reproduce with:"))
        result = dataclasses.replace(result, detail=detail.strip(), area="start")
        why = f"{result.backend or 'the backend'} cannot be checked"
        if _MISUSE in (result.message or ""):
            # Its message is the whole story, on any rank.
            message = (result.message or "").partition(_MISUSE)[2]
            result = dataclasses.replace(result, message=message, detail=message)
        recorder.of(self._config).stop(why, result)
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_FOR_CONTROLLER] = dataclasses.asdict(result)
        return why


def _phase(
    item: pytest.Item, when: Literal["setup", "call", "teardown"], **arguments: object
) -> pytest.TestReport:
    hook = getattr(item.ihook, f"pytest_runtest_{when}")
    call: pytest.CallInfo[None] = pytest.CallInfo.from_call(
        lambda: hook(item=item, **arguments), when, reraise=KeyboardInterrupt
    )
    report: pytest.TestReport = item.ihook.pytest_runtest_makereport(item=item, call=call)
    return report
