"""The JSON report. Its format is a promise: see docs/reports.md before changing a key."""

import dataclasses
import json
import re
from collections.abc import Sequence

from ..verdict.decision import FIXED
from .records import Result, Run, count

VERSION = 1
_NARROWING = ("--quick", "--only", "-k", "--lf", "--deselect")
_BLOCKED = re.compile(r"Failed: .* is (still )?blocked after [\d.]+ s")


def render(run: Run) -> str:
    document = {
        "version": VERSION,
        "verdict": run.verdict,
        "complete": run.complete,
        "stopped_by": run.stopped_by,
        "failed_by": run.failed_by,
        "selection": run.selection,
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
    """Returns the run in a JSON report of any release.

    Raises ValueError, with the reason, if the data is not such a report.
    """
    # This import is late, so that only the commands that read reports pay for it.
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
    if "selection" not in document:
        run = dataclasses.replace(run, selection=_selection_in(run.command))
    return dataclasses.replace(run, tests=tuple(map(_with_todays_kind, run.tests)))


def _selection_in(command: Sequence[str]) -> tuple[str, ...]:
    """Returns the options in a command that leave tests out.

    A report from an early release has no `selection`, so its command is the only source.
    """
    flags = (word if word.startswith("--") else word[:2] for word in command)
    return tuple(dict.fromkeys(flag for flag in flags if flag in _NARROWING))


def _with_todays_kind(test: Result) -> Result:
    """Returns the result with the kind of failure that this release would give it.

    Early releases gave the kind "error" to a known failure that passed, and the kind "wrong" to a
    blocked call.
    """
    message = test.message or ""
    if test.outcome == "failed" and message.startswith(FIXED):
        return dataclasses.replace(test, kind="fixed")
    if test.kind == "wrong" and _BLOCKED.search(message):
        return dataclasses.replace(test, kind="hang")
    return test
