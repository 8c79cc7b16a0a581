"""`c10d-test report`, which merges JSON reports, compares them with a baseline and renders them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import pytest
from rich.console import Console

from ..errors import Misuse
from ..report import files, merging, terminal
from ..report.baseline import check_fits, compare
from ..report.records import Run


def run(
    console: Console, inputs: Sequence[str], baseline: str | None, outputs: Sequence[str]
) -> int:
    """Merges the reports in `inputs`, writes and shows the result, and returns the exit status."""
    sources = files.paths_in(inputs)
    targets = files.paths_in(outputs)
    if not sources:
        raise Misuse("name at least one JSON report")
    for path in targets:
        files.check_writable(path)
    merged = merging.merge([files.read(path) for path in sources])
    if len(sources) > 1:
        merged = dataclasses.replace(merged, command=("c10d-test", "report", *map(str, sources)))
    if earlier := read_baseline(baseline):
        check_fits(merged.backends, *earlier)
        merged = compare(merged, *earlier)
    for path in targets:
        files.write(path, merged)
    terminal.show(merged, console)
    terminal.show_verdict(merged, console)
    if any(merging.missing_shards(merged.shards)):
        return pytest.ExitCode.TESTS_FAILED
    return exit_status(merged)


def read_baseline(name: str | None) -> tuple[Run, str] | None:
    """Returns the run in a baseline's file with the file's name, or None if no file is named."""
    return None if name is None else (files.read(Path(name).expanduser()), name)


def exit_status(run: Run) -> int:
    """Returns the exit status that a run deserves, taking its baseline into account."""
    if run.is_accepted:
        return pytest.ExitCode.OK
    if run.verdict == "failed" or (run.baseline and run.baseline.regressed):
        return pytest.ExitCode.TESTS_FAILED
    return pytest.ExitCode.NO_TESTS_COLLECTED if run.complete else pytest.ExitCode.INTERRUPTED
