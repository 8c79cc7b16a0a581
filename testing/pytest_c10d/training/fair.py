"""Launches a program and a fair reference for it, as `run_ranks.compare` and `run --like` do."""

import collections
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

from ..errors import RankFailure
from . import comparing, samples, wording
from .differences import SIDES, Difference, Outcome
from .recording import Recording, steps_of
from .records import Terms
from .steps import Step

_OVERLAP_BY_CHANCE = 0.1
_WITH_OWN_SEEDS = (
    "the ranks with seeds of their own, which gives them other data or weights. That is a fault "
    "if they must agree on something random, such as a split of the data"
)

Role = Literal["run", "probe", "reference"]
Launcher = Callable[[Role, Terms], Recording]
"""A function that launches the program and returns its recording.

A probe is a launch of the reference for one step, which shows how many samples it loads.
"""
Compare = Callable[[Recording, Recording], Outcome]


class Compared(NamedTuple):
    """The recordings of a run and its reference, and the outcome of comparing them."""

    run: Recording
    reference: Recording | None
    outcome: Outcome
    changes: Sequence[str] = ()
    """What was changed in the program, in words."""


def compare(launch: Launcher, compare: Compare, like: int) -> Compared:
    """Launches the program and a reference on `like` ranks, and compares their training.

    Each rank first gets seeds of its own, as on a cluster. If those seeds may be why the runs
    cannot be compared, both are launched again with one seed for all ranks.
    """
    first = _compare(launch, compare, like, Terms())
    if not _may_be_down_to_seeds(first):
        return first
    second = _compare(launch, compare, like, Terms(shares_seeds=True))
    found = second.outcome.difference
    if not (found and found.kind in ("twins", "repeats")):
        left_out = [*second.outcome.not_compared, _WITH_OWN_SEEDS]
        return second._replace(outcome=Outcome(found, left_out))
    # Ranks that draw their samples at random draw the same ones from a shared seed. That is the
    # program's fault only if their samples overlapped with seeds of their own too.
    if samples.overlap(steps_of(first.run)) > _OVERLAP_BY_CHANCE:
        return second
    hint = "From one seed the ranks get the same samples, so a DistributedSampler may be missing."
    assert first.outcome.difference is not None
    return first._replace(outcome=Outcome(first.outcome.difference._replace(note=hint)))


def _compare(launch: Launcher, compare: Compare, like: int, terms: Terms) -> Compared:
    """Launches the run, a probe if one is needed, and the reference, and compares once."""
    run = launch("run", terms)
    taken = steps_of(run)
    if found := comparing.of_one_run(SIDES[0], taken) or comparing.twins_in(taken):
        return Compared(run, None, Outcome(found))
    terms = terms._replace(orders_from=taken[0].folder)
    try:
        if "loader" in taken[0].changes and like != taken[0].size:
            terms = _for_the_same_batch(terms, taken[0], steps_of(launch("probe", terms)))
        reference = launch("reference", terms)
    except RankFailure as failure:
        found = Difference("no reference", str(failure))
        return Compared(run, None, Outcome(found), wording.changes(terms, taken[:1]))
    outcome = compare(run, reference)
    found = outcome.difference
    if found and terms.batch_factor != 1 and _may_go_by_the_batch(found, taken):
        what = found.what or "the runs took unequal counts of steps"
        outcome = outcome._replace(difference=found._replace(kind="by the batch", what=what))
    changes = wording.changes(terms, [*taken[:1], *steps_of(reference)[:1]])
    return Compared(run, reference, outcome, changes)


def _for_the_same_batch(terms: Terms, ours: Step, probe: Sequence[Step]) -> Terms:
    """Returns the terms that give the reference the run's global batch, and a rate to match.

    The terms go by what each launch has really loaded, since a script's batch size may be global or
    per rank.
    """
    if not probe or samples.match([ours], probe, 0) != "other":
        return terms
    if len(samples.of(ours).samples) == len(samples.of(probe[0]).samples):
        return terms
    factor = Fraction(len(samples.shares(ours)), len(samples.shares(probe[0])))
    rates = ours.base_rates.get(0, 0) / probe[0].base_rates.get(0, math.inf)
    # A script usually raises its rate in proportion to the global batch, or to its square root.
    is_by_a_rule = any(math.isclose(rates, factor**power) for power in (1, 0.5))
    return terms._replace(batch_factor=factor, rate_factor=rates if is_by_a_rule else 1)


def _may_go_by_the_batch(found: Difference, run: Sequence[Step]) -> bool:
    """Tells whether scaling the reference's batch size may have caused the difference.

    The reference's script still believes in its own batch size, and may plan its steps by that.
    """
    if found.kind != "settings":
        return found.kind == "step counts"
    # No batch size explains ranks that disagree with each other.
    step = run[found.step - 1]
    settings = collections.defaultdict(set)
    for one in step.parameters:
        if one.settings:
            settings[one.stage, one.names].add(tuple(one.settings.items()))
    return len(set(step.base_rates.values())) < 2 and all(len(it) < 2 for it in settings.values())


def _may_be_down_to_seeds(compared: Compared) -> bool:
    """Tells whether the ranks' own seeds may be why the first weights or samples differ."""
    found = compared.outcome.difference
    if not (found and found.step == 1 and found.kind in ("first weights", "samples")):
        return False
    changes = steps_of(compared.run)[0].changes
    return "no seed" in changes or (found.kind == "samples" and "loader" in changes)
