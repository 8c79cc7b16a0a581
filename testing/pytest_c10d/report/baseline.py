"""What has changed since an earlier run. Pure."""

import dataclasses
from collections.abc import Callable

from .records import Change, Comparison, Run

_PASSING = ("passed", "fixed")
_FAILING = ("wrong", "error", "hang", "crash")
_SKIPPED = ("skipped", "unsupported")


def compare(run: Run, earlier: Run, file: str) -> Run:
    """The run, with its comparison to the earlier one that `file` holds."""
    before = {test.id: test.state for test in earlier.tests}
    changes = [Change(test.id, before.get(test.id), test.state) for test in run.tests]

    def those(is_wanted: Callable[[Change], bool]) -> tuple[Change, ...]:
        return tuple(filter(is_wanted, changes))

    failing, skipped = those(_is_newly_failing), those(_is_newly_skipped)
    comparison = Comparison(
        file,
        newly_failing=failing,
        fixed=those(_is_fixed),
        newly_skipped=skipped,
        not_run=len(before.keys() - {test.id for test in run.tests}),
        regressed=bool(failing) or any(change.was in _PASSING for change in skipped),
    )
    return dataclasses.replace(run, baseline=comparison)


def _is_newly_failing(change: Change) -> bool:
    if change.now == "known_failure":
        return change.was in _PASSING
    return change.now in _FAILING and change.was not in _FAILING


def _is_fixed(change: Change) -> bool:
    return change.now in _PASSING and change.was in (*_FAILING, "known_failure")


def _is_newly_skipped(change: Change) -> bool:
    return change.now in _SKIPPED and change.was not in (None, *_SKIPPED)
