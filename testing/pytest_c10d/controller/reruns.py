"""Runs a test that has passed again under each variation, before pytest has heard of the pass."""

import dataclasses
import functools
from collections.abc import Generator
from typing import Any, NamedTuple

import pytest

from .._compat import pytest_api
from ..marks.options import SETTINGS
from ..protocol.variation import Variation
from ..shake import plan
from . import rerun
from .launches import Launches
from .shaking import ATTEMPT, WHY_NOT, Attempt

_REPRODUCE = "Reproduce with: "
_LEAST_SECONDS = 15


class _Failure(NamedTuple):
    """A run that has failed, with the report of its first failing phase."""

    attempt: Attempt
    report: pytest.TestReport


class Reruns:
    """The plugin. A test stays one line in pytest's report, since only one call is logged."""

    def __init__(self, launches: Launches) -> None:
        self._launches, self._is_busy = launches, False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, Any]:
        report = yield
        attempt, settings = item.stash.get(ATTEMPT, None), item.config.stash[SETTINGS]
        if self._is_busy or not (attempt or WHY_NOT in item.stash) or pytest_api.is_inside_a_call():
            return report
        if call.when == "teardown" and attempt:
            # Another plugin may run the item again.
            del item.stash[ATTEMPT]
        if attempt and settings.variation:
            if report.failed:
                _name(item, report, _Failure(attempt, report))
            elif call.when == "call":
                _check_it_applied(report, attempt)
        elif call.when == "call" and report.passed and not hasattr(report, "wasxfail"):
            if any(item.config.getoption(name, False) for name in ("usepdb", "trace")):
                item.stash[WHY_NOT] = "the debugger would open in each run; use --c10d-variation"
            if WHY_NOT in item.stash and (attempt or settings.shake):
                report.c10d_shaken = (0, item.stash[WHY_NOT])
            elif attempt:
                self._shake(item, report, attempt)
        return report

    def _shake(self, item: pytest.Item, report: Any, first: Attempt) -> None:
        self._is_busy = True
        # Each run has a deadline of its own.
        getattr(item.config.hook, "pytest_timeout_cancel_timer", lambda item: None)(item=item)
        try:
            ending = pytest_api.run_phase(item, "teardown", nextitem=item.parent)
            if ending.failed:
                report.outcome, report.longrepr = "failed", ending.longrepr
            else:
                self._vary(item, report, first)
            for name in ("c10d_reach", "c10d_notes"):
                vars(report).setdefault(name, []).extend(getattr(ending, name, ()))
            pytest_api.reopen(item)
        finally:
            self._is_busy = False

    def _vary(self, item: pytest.Item, report: Any, first: Attempt) -> None:
        count, why_not = 0, ""
        for count, variation in enumerate(plan.variations(first.notes), 1):
            if failure := self._run(item, report, variation):
                # Twice, since a race may also show in a plain run by chance.
                plain = functools.partial(self._run, item, report, Variation())
                if control := plain() and plain():
                    told = _message(control.report).partition("\n")[0]
                    count, why_not = 0, f"it cannot be rerun: a second plain run fails with {told}"
                else:
                    _name(item, report, self._narrow(item, report, failure))
                break
        report.c10d_shaken = (count, why_not)

    def _narrow(self, item: pytest.Item, report: Any, failure: _Failure) -> _Failure:
        variation, failures = failure.attempt.variation, {failure.attempt.variation: failure}
        if variation.kind != "late":
            return failure

        def fails(narrower: Variation) -> bool:
            if found := self._run(item, report, narrower):
                failures[narrower] = found
            return found is not None

        narrowest = plan.narrow(variation, list(failure.attempt.notes.places), fails)
        attempt, told = failures.get(narrowest, failure)
        return _Failure(dataclasses.replace(attempt, variation=narrowest), told)

    def _run(self, item: pytest.Item, outer: Any, variation: Variation) -> _Failure | None:
        item.stash[ATTEMPT] = attempt = Attempt(variation, is_a_rerun=True)
        if variation.kind == "clock":
            # A test that sleeps for a time which it has measured would use up its whole deadline.
            attempt.seconds = _LEAST_SECONDS + outer.duration
        self._launches.begin_test()
        pytest_api.renew_request(item)
        with pytest_api.leaving_no_trace(item):
            reports = [pytest_api.run_phase(item, "setup")]
            if reports[0].passed:
                reports.append(pytest_api.run_phase(item, "call"))
            reports.append(pytest_api.run_phase(item, "teardown", nextitem=item.parent))
        outer.duration += sum(one.duration for one in reports)
        failed = next((one for one in reports if one.failed), None)
        if failed is None or (variation.kind == "clock" and not attempt.has_diverged):
            return None
        failed.sections = reports[-1].sections
        return _Failure(attempt, failed)


def _name(item: pytest.Item, report: Any, failure: _Failure) -> None:
    """Makes `report` that of the failure, under a headline that names the variation."""
    (attempt, failed), variation = failure, failure.attempt.variation
    headline = plan.describe(variation, attempt.notes)
    command = _REPRODUCE + rerun.rerun_command(item, variation.name)
    told = failed.longreprtext.partition(_REPRODUCE)[0].strip()
    place = getattr(failed.longrepr, "reprcrash", None)
    path, line = (place.path, place.lineno) if place else (str(item.path), 0)
    summary = f"{headline}: {_message(failed)}"
    report.longrepr = pytest_api.join_tracebacks(
        [f"{headline}.", told, command], path, line, summary
    )
    report.outcome, report.sections = "failed", failed.sections
    report.c10d_kind = getattr(failed, "c10d_kind", "wrong")


def _check_it_applied(report: Any, attempt: Attempt) -> None:
    variation, notes = attempt.variation, attempt.notes
    has_rank = variation.kind == "seed" or variation.number < notes.size
    found = notes.places if variation.kind == "late" else notes.threads.get(variation.number, {})
    is_met = has_rank and all(place in found for place in variation.where)
    report.c10d_shaken = (1, "") if is_met else (0, f"it has no place for {variation.name}")


def _message(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message) if crash else report.longreprtext
