"""Finds what has changed since an earlier run, the baseline. This module does no I/O."""

import dataclasses
from collections.abc import Callable, Collection

from ..errors import Misuse
from .records import PASSING, Change, Comparison, Result, Run

_FAILING = ("wrong", "error", "hang", "crash")
_SKIPPED = ("skipped", "unsupported")


def check_fits(backends: Collection[str], earlier: Run, file: str) -> None:
    """Raises `Misuse` if the baseline lacks one of the backends, whose tests it cannot judge."""
    if others := sorted(set(backends) - set(earlier.backends)):
        raise Misuse(
            f"the baseline {file} is a report of {', '.join(earlier.backends)}, and this run is of "
            f"{', '.join(others)}. Give an earlier report of the same backend"
        )


def compare(run: Run, earlier: Run, file: str) -> Run:
    """Returns the run with its comparison to `earlier`, the run that was read from `file`."""
    before = {test.id: test for test in earlier.tests}
    pairs = [(before.get(test.id), test) for test in run.tests]

    def those(is_wanted: Callable[[Result | None, Result], bool]) -> tuple[Change, ...]:
        return tuple(
            Change(now.id, was.state if was else None, now.state)
            for was, now in pairs
            if is_wanted(was, now)
        )

    failed = ((was, now) for was, now in pairs if now.outcome == "failed")
    comparison = Comparison(
        file,
        newly_failing=those(_is_newly_failing),
        fixed=those(_is_fixed),
        newly_skipped=those(_is_newly_skipped),
        not_run=len(before.keys() - {test.id for test in run.tests}),
        regressed=False,
        excused=tuple(now.id for was, now in failed if not _is_newly_failing(was, now)),
    )
    comparison = dataclasses.replace(comparison, regressed=bool(comparison.regressions))
    return dataclasses.replace(run, baseline=comparison)


def _is_newly_failing(was: Result | None, now: Result) -> bool:
    """Tells whether a test fails in a way that it did not in the baseline.

    A failure of another kind counts as new, since an error may have become silent corruption.
    """
    if now.outcome == "known_failure":
        if was is None:
            return False
        if was.state in (*_FAILING, "known_failure"):
            return was.kind != now.kind
        return was.state in PASSING
    return now.state in _FAILING and (was is None or was.state != now.state)


def _is_fixed(was: Result | None, now: Result) -> bool:
    return now.state in PASSING and was is not None and was.state in (*_FAILING, "known_failure")


def _is_newly_skipped(was: Result | None, now: Result) -> bool:
    return now.state in _SKIPPED and was is not None and was.state not in _SKIPPED
