"""Hands a rank's snapshots to the controller, as syrupy privately does for a worker of xdist.

A rank hands over after each test. If it did so only at its end and were lost before then, the
snapshots of its earlier tests would look unused, and be deleted. The tests in
tests/framework/session_state check this module.
"""

from collections.abc import Iterable
from typing import Any

import pytest


def packages(config: pytest.Config) -> tuple[str, ...]:
    """Returns syrupy's package name if the loaded release can hand over, and else no name."""
    return ("syrupy",) if hasattr(getattr(config, "_syrupy", None), "add_worker_report") else ()


def hand_over(config: Any) -> dict[str, Any] | None:
    """Writes a rank's new snapshots, and returns syrupy's report of the snapshots used.

    The report covers the time since the last call, and is None if there is nothing to report.
    """
    if not (packages(config) and config._syrupy._assertions):
        return None
    output: dict[str, Any] = {}
    with pytest.MonkeyPatch.context() as changes:
        # The rank poses as a worker, because syrupy deletes unused snapshots anywhere else.
        changes.setenv("PYTEST_XDIST_WORKER", "rank")
        changes.setattr(config, "workeroutput", output)
        config._syrupy.finish()
    config._syrupy._assertions = []
    return output


def take_in(config: Any, outputs: Iterable[dict[str, Any]]) -> None:
    """Adds the ranks' reports to that of the controller, which alone knows the tests' outcomes."""
    for output in outputs:
        session = config._syrupy
        session.add_written_snapshot_locations(output.get("syrupy_write_sidecars", ()))
        if report := output.get("syrupy_report"):
            session.add_worker_report(report | {"selected": {}})
            vars(session)["_merge_worker_reports"] = lambda: _merge(config._syrupy)
            vars(session)["_publish_worker_report"] = lambda: _publish(config._syrupy)


def _merge(session: Any) -> None:
    """Fills in the tests' outcomes, and then has syrupy merge the ranks' reports."""
    outcomes = {test: status.value for test, status in session._selected_items.items()}
    session._worker_reports[0]["selected"] = outcomes
    type(session)._merge_worker_reports(session)


def _publish(session: Any) -> None:
    """Has a worker of xdist pass its ranks' reports on as a part of its own report."""
    _merge(session)
    type(session)._publish_worker_report(session)
