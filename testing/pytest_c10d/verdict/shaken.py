"""Decides what a test's runs under the variations come to, and which to run next."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from ..diagnosis.findings import Deadlock, Mismatch, Unmatched
from ..protocol.variation import Variation
from .decision import Verdict, refusal


class Trial(Protocol):
    """One more run of the test."""

    failure: str | None
    """The message of its first failing phase."""
    has_diverged: bool
    obstacle: str
    """Why it says nothing of the test."""

    @property
    def places(self) -> Sequence[str]:
        """Those at which the late rank was held."""


class Shaken(NamedTuple):
    """What came of all the runs."""

    variations: int
    why_not: str = ""
    fails_under: Variation | None = None


def search(variations: Iterable[Variation], run: Callable[[Variation], Trial]) -> Shaken:
    """Runs the test under each variation, until one makes it fail."""
    count = 0
    for count, variation in enumerate(variations, 1):
        trial = run(variation)
        if trial.obstacle:
            return Shaken(0, f"it cannot be rerun: {trial.obstacle}")
        # Many a correct test fails by a clock that jumps, but its ranks still agree on their calls.
        if trial.failure is None or (variation.kind == "clock" and not trial.has_diverged):
            continue
        # Twice, since a race may also show in a plain run by chance.
        if run(Variation()).failure is not None and (plain := run(Variation()).failure) is not None:
            told = plain.partition("\n")[0]
            return Shaken(0, f"it cannot be rerun: a second plain run fails with {told}")
        if variation.kind == "late":
            variation = narrow(variation, trial.places, lambda one: run(one).failure is not None)
        return Shaken(count, fails_under=variation)
    return Shaken(count)


def narrow(
    variation: Variation, places: Sequence[str], fails: Callable[[Variation], bool]
) -> Variation:
    """Finds the one place at which a hold makes the test fail, if a search by halves can."""
    while len(places) > 1:
        middle = len(places) // 2
        # The later half first, since the last hold before a failure is the likeliest cause.
        halves = (places[middle:], places[:middle])
        places = next((it for it in halves if fails(variation._replace(where=tuple(it)))), ())
    return variation._replace(where=tuple(places))


def of_a_variation(headline: str, message: str, details: Sequence[str]) -> Verdict:
    """Fails a test under a headline that names the variation."""
    return refusal(f"{headline}: {message}", [f"{headline}.", *details])


def shows_divergence(verdict: Verdict, raised: Collection[int]) -> bool:
    """Tells whether the ranks' calls have stopped matching, and no rank's own error is why."""
    result = verdict.result
    if isinstance(result.finding, Mismatch):
        return True
    failures = (failure for report in result.reports for failure in report.failures)
    # Of an adopted process only the exit is known. torch ends the others after the first.
    exits = [rank for rank, how in result.departed.items() if how == "failed"][:1]
    exits += [known.rank for known in result.ranks if known.exited]
    if any(one.source == "test" for one in failures) or not set(raised).issuperset(exits):
        return False
    is_lost = bool(exits) or any(report.failures for report in result.reports)
    return is_lost or isinstance(result.finding, Deadlock | Unmatched)
