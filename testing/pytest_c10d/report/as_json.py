"""The JSON report. Its format is a promise: see docs/reports.md before changing a key."""

import dataclasses
import json

from .records import Run, count

VERSION = 1


def render(run: Run) -> str:
    document = {
        "version": VERSION,
        "verdict": run.verdict,
        "complete": run.complete,
        "stopped_by": run.stopped_by,
        "backends": run.backends,
        "command": run.command,
        "started": run.started,
        "seconds": run.seconds,
        "environment": dict(run.environment),
        "selected": run.selected,
        "totals": count(run.tests),
        "notes": run.notes,
        "tests": [
            {key: value for key, value in dataclasses.asdict(test).items() if value is not None}
            for test in run.tests
        ],
    }
    return json.dumps(document, indent=1) + "\n"
