"""Decides which variations of a shaken test to run, and what their runs prove."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from ..diagnosis.findings import Deadlock, Mismatch, Unmatched
from ..protocol.variation import Variation
from .decision import Verdict, refusal


class Trial(Protocol):
    """One rerun of the test, under a variation or plain."""

    failure: str | None
    """The message of the run's first failing phase, or None if no phase failed."""
    has_diverged: bool
    """Whether the ranks' calls stopped matching in the run."""
    obstacle: str
    """Why the run says nothing about the test. It is empty if the run counts."""

    @property
    def places(self) -> Sequence[str]:
        """The places at which the late rank was held."""


class Shaken(NamedTuple):
    """What came of all the runs of a shaken test."""

    variations: int
    """How many variations were run. It is 0 if the test could not be shaken."""
    why_not: str = ""
    """Why the test could not be shaken, if it could not."""
    fails_under: Variation | None = None


def search(variations: Iterable[Variation], run: Callable[[Variation], Trial]) -> Shaken:
    """Runs the test under each variation in turn, until a variation makes it fail."""
    count = 0
    for count, variation in enumerate(variations, 1):
        trial = run(variation)
        if trial.obstacle:
            return Shaken(0, f"it cannot be rerun: {trial.obstacle}")
        # Many correct tests fail when a clock jumps, but their ranks still agree on their calls.
        if trial.failure is None or (variation.kind == "clock" and not trial.has_diverged):
            continue
        # A plain run has to fail twice to count, since a race may also show in it by chance.
        if run(Variation()).failure is not None:
            plain = run(Variation()).failure
            if plain is not None:
                told = plain.partition("\n")[0]
                return Shaken(0, f"it cannot be rerun: a second plain run fails with {told}")
        if variation.kind == "late":
            variation = narrow(variation, trial.places, lambda one: run(one).failure is not None)
        return Shaken(count, fails_under=variation)
    return Shaken(count)


def narrow(
    variation: Variation, places: Sequence[str], fails: Callable[[Variation], bool]
) -> Variation:
    """Returns the variation with only the one place at which a hold makes the test fail.

    It searches by halves. If neither half fails alone, the variation holds at all places again.
    """
    while len(places) > 1:
        middle = len(places) // 2
        # The later half goes first, since the last hold before a failure is the likeliest cause.
        halves = (places[middle:], places[:middle])
        places = next((it for it in halves if fails(variation._replace(where=tuple(it)))), ())
    return variation._replace(where=tuple(places))


def of_a_variation(headline: str, message: str, details: Sequence[str]) -> Verdict:
    """Returns a verdict that fails a test under a headline which names the variation."""
    return refusal(f"{headline}: {message}", [f"{headline}.", *details])


def shows_divergence(verdict: Verdict, raised: Collection[int]) -> bool:
    """Tells whether the ranks' calls have stopped matching, other than by a rank's own error."""
    result = verdict.result
    if isinstance(result.finding, Mismatch):
        return True
    failures = (failure for report in result.reports for failure in report.failures)
    # Only the exit of an adopted process is known. The first failed exit alone counts, since torch
    # ends the other processes after it.
    exits = [rank for rank, how in result.departed.items() if how == "failed"][:1]
    exits += [known.rank for known in result.ranks if known.exited]
    if any(one.source == "test" for one in failures) or not set(raised).issuperset(exits):
        return False
    is_lost = bool(exits) or any(report.failures for report in result.reports)
    return is_lost or isinstance(result.finding, Deadlock | Unmatched)
