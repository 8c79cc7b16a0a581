"""syrupy's hand-over from a worker of xdist, all of which is private.

A rank hands over after each test. Were it lost before its end, the snapshots of its earlier tests
would look unused, and be deleted. tests/framework/session_state checks it.
"""

from collections.abc import Iterable
from typing import Any

import pytest


def packages(config: pytest.Config) -> tuple[str, ...]:
    """Gives syrupy's name, if it is a release that can do this."""
    return ("syrupy",) if hasattr(getattr(config, "_syrupy", None), "add_worker_report") else ()


def hand_over(config: Any) -> dict[str, Any] | None:
    """Writes a rank's new snapshots, and gives its account of those used since the last call."""
    if not (packages(config) and config._syrupy._assertions):
        return None
    output: dict[str, Any] = {}
    with pytest.MonkeyPatch.context() as changes:
        # Only outside a worker does syrupy prune.
        changes.setenv("PYTEST_XDIST_WORKER", "rank")
        changes.setattr(config, "workeroutput", output)
        config._syrupy.finish()
    config._syrupy._assertions = []
    return output


def take_in(config: Any, outputs: Iterable[dict[str, Any]]) -> None:
    """Adds the ranks' accounts to that of pytest's process, which alone knows the outcomes."""
    for output in outputs:
        session = config._syrupy
        session.add_written_snapshot_locations(output.get("syrupy_write_sidecars", ()))
        if report := output.get("syrupy_report"):
            session.add_worker_report(report | {"selected": {}})
            vars(session)["_merge_worker_reports"] = lambda: _merge(config._syrupy)
            vars(session)["_publish_worker_report"] = lambda: _publish(config._syrupy)


def _merge(session: Any) -> None:
    outcomes = {test: status.value for test, status in session._selected_items.items()}
    session._worker_reports[0]["selected"] = outcomes
    type(session)._merge_worker_reports(session)


def _publish(session: Any) -> None:
    """Has a worker of xdist pass its ranks' accounts on as a part of its own."""
    _merge(session)
    type(session)._publish_worker_report(session)
