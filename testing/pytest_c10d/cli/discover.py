"""`c10d-test discover`, which probes a backend and prints a test file that describes it."""

import contextlib
import itertools
import json
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import pytest
from rich.console import Console

from ..backends import registry
from ..backends.capabilities import DTYPES
from ..errors import Misuse
from ..report import terminal, wording
from ..report.records import Result, Run
from . import declarations, scaffold
from .declarations import Use
from .plugin import Target
from .session import Session


def run(console: Console, target: Target, output: Path | None) -> int:
    """Runs the probes, writes the test file to `output` or stdout, and returns the exit status."""
    backend = target.backend
    if "," in backend and len(registry.split(backend)) > 1:
        raise Misuse(f"discover describes one backend; {backend!r} names several")
    if output:
        # A file that cannot be written is refused now, and not after the probes have run.
        _create(output, "")
        output.unlink()
    session = Session(console, target.command("discover"))
    # Whatever pytest or the backend's module prints must not end up in the file.
    with contextlib.redirect_stdout(sys.stderr):
        args = ["--runxfail", *target.pytest_args]
        status = session.main(["starting.py", "probes.py"], target._replace(pytest_args=args))
    result = session.run
    if session.show_why_it_could_not_start():
        return pytest.ExitCode.TESTS_FAILED
    if result is None or status == pytest.ExitCode.USAGE_ERROR:
        return status
    if not result.complete and not result.tests:
        terminal.say(console, f"{wording.problems(result)[0]}. No file was made.", "yellow")
        return status or pytest.ExitCode.INTERRUPTED
    if result.verdict == "empty":
        why = result.tests[0].reason if result.tests else "no probe was selected"
        raise Misuse(f"nothing could be probed: {why}")

    unsupported = _unsupported(result, session.properties)
    unsupported += _not_probed(registry.resolve(backend).unsupported, session.properties)
    defects = [_defect(test) for test in result.failures]
    partial = _why_partial(result)
    text = scaffold.render(target, unsupported, defects, partial)
    if output:
        _create(output, text)
    else:
        sys.stdout.write(text)
    for defect in defects:
        terminal.say(console, f"defect: {defect}", "red")
    summary = f"{len(result.tests)} probes: {len(unsupported)} unsupported, {len(defects)} defects."
    if output:
        summary += f" Next: pytest {output}"
    terminal.say(console, f"{partial}\nPARTIAL: {summary}" if partial else summary)
    return pytest.ExitCode.OK if result.complete else pytest.ExitCode.INTERRUPTED


def _why_partial(run: Run) -> str:
    """Returns a sentence on why only some probes ran, or "" if all of them ran."""
    if not run.complete:
        return f"Only {len(run.tests)} of {run.selected} probes ran: {run.stopped_by}."
    return f"Only the probes of {' '.join(run.selection)} ran." if run.selection else ""


def _unsupported(run: Run, properties: dict[str, dict[str, object]]) -> list[str]:
    """Returns the capabilities to declare as unsupported, from what the probes recorded."""
    refused: list[Use] = []
    others: list[Use] = []
    for test in run.tests:
        for use, worked in _seen(properties.get(test.id, {})):
            if not worked and test.outcome == "passed":
                refused.append(use)
            else:
                others.append(use)
        if test.outcome == "failed":
            others += _uses_of(test)
    if _why_partial(run):
        others += _not_ruled_out(refused)
    return declarations.shortest(refused, others)


def _not_ruled_out(refused: Collection[Use]) -> Iterator[Use]:
    """Yields the uses that may still work, so that a partial result claims nothing about them."""
    # This import is late because pytest must import the bases first, to rewrite their assertions.
    from ..common.comm.kit.call import DEFINED_ON, OPERATIONS, REDUCTIONS

    reduced = (
        (name, op, dtype) for name in REDUCTIONS for op in DEFINED_ON for dtype in DEFINED_ON[op]
    )
    for use in (*itertools.product(OPERATIONS, DTYPES), *reduced):
        if not any(set(one) - {"SUM"} <= set(use) for one in refused):
            yield use


def _seen(properties: dict[str, object]) -> Iterator[tuple[Use, bool]]:
    """Yields each use that one probe recorded, and whether the use worked."""
    for names, worked in json.loads(str(properties.get("seen", "{}"))).items():
        yield tuple(names.split("+")), worked


def _uses_of(test: Result) -> list[Use]:
    """Returns the uses that a failed probe tried.

    These uses are defects, so they must not be declared unsupported.
    """
    function, _, parameters = test.name.removesuffix("]").partition("[")
    if function in ("test_feature", "test_interface"):
        return [tuple(parameters.rpartition("-")[2].split("+"))]
    names = [name for name in (test.operation, test.dtype, test.reduce_op) if name]
    if test.dtype:
        return [(*names, "SUM")]
    if test.reduce_op:
        return [tuple(names)]
    return [(*names, function.removeprefix("test_"))]


def _not_probed(declared: Collection[str], properties: dict[str, dict[str, object]]) -> list[str]:
    """Returns the entries already declared unsupported that name a capability no probe tried."""
    probed = {name for one in properties.values() for use, _ in _seen(one) for name in use}
    return sorted(entry for entry in declared if not set(entry.split("+")) <= probed)


def _defect(test: Result) -> str:
    """Describes a failed probe in one line."""
    use = " ".join(name for name in _uses_of(test)[0] if name != "SUM")
    return f"{use}: {test.kind}: {wording.one_line(test.message)}"


def _create(path: Path, text: str) -> None:
    """Writes a new file, and raises `Misuse` if the file exists or cannot be written."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise Misuse(f"{path} exists, and discover overwrites nothing") from None
    except OSError as error:
        raise Misuse(f"cannot write {path}: {error.strerror}") from None
