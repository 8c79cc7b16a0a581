"""The JSON report. Its format is a promise: see docs/reports.md before changing a key."""

import dataclasses
import json

from ..verdict.decision import FIXED
from .records import Result, Run, count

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
        "shards": [dataclasses.asdict(shard) for shard in run.shards],
        "baseline": dataclasses.asdict(run.baseline) if run.baseline else None,
        "tests": [
            {key: value for key, value in dataclasses.asdict(test).items() if value is not None}
            for test in run.tests
        ],
    }
    return json.dumps(document, indent=1) + "\n"


def parse(data: bytes) -> Run:
    """A report of any release. Raises ValueError, with the reason, for anything else."""
    # Only the commands that read reports pay for importing it.
    import msgspec

    document = json.loads(data)
    if not (isinstance(document, dict) and {"version", "tests"} <= document.keys()):
        raise ValueError("it has no `version` and `tests`")
    if document["version"] != VERSION:
        raise ValueError(
            f"its version is {document['version']!r}, and this release reads {VERSION}"
        )
    try:
        run = msgspec.convert(document, Run)
    except msgspec.ValidationError as error:
        raise ValueError(error) from None
    if any(not 1 <= shard.number <= shard.count for shard in run.shards):
        raise ValueError("a shard's number is out of range")
    return dataclasses.replace(run, tests=tuple(map(_with_todays_kind, run.tests)))


def _with_todays_kind(test: Result) -> Result:
    """The first releases gave the kind `error` to a known failure that passed."""
    is_fixed = test.outcome == "failed" and (test.message or "").startswith(FIXED)
    return dataclasses.replace(test, kind="fixed") if is_fixed else test
