"""Compares the samples that two runs have seen in their steps. Pure."""

import collections
from collections.abc import Sequence
from typing import Literal

from ..protocol.text import alike
from ..tracing.training.seen import Sample, Seen
from .steps import Step

Match = Literal["same", "padded", "other", "unknown"]


def of(step: Step) -> Seen:
    """Returns a step's global batch. Ranks that were given the same rows count once."""
    return sum(shares(step), Seen())


def shares(step: Step) -> list[Seen]:
    """Returns the distinct batches that the ranks were given in a step."""
    return list({seen.samples: seen for seen in step.seen.values() if seen.samples}.values())


def twins(step: Step) -> list[int]:
    """Returns data-parallel ranks that got the same losses from the same samples in a step."""
    parts = collections.defaultdict(list)
    for one in step.parameters:
        # Ranks with other pieces of the model, as in tensor parallelism, are meant to share data.
        piece = one.before.coordinate[one.data_dims :] if one.data_dims else one.before.file
        parts[one.rank].append((one.names, piece))
    groups = alike((rank, (seen, *parts[rank])) for rank, seen in step.seen.items() if seen.samples)
    return next((sorted(ranks) for ranks in groups.values() if len(ranks) > 1), [])


def match(run: Sequence[Step], reference: Sequence[Step], at: int) -> Match:
    """Says whether two runs saw the same samples in the step with the index `at`.

    The answer is "padded" if a sampler has evened out the end of an epoch, and "unknown" if no
    samples were seen in one of the runs.
    """
    ours = of(run[at])
    theirs = of(reference[at])
    if not (ours.samples and theirs.samples):
        return "unknown"
    extra, missing = unmatched(ours.samples, theirs.samples)
    is_laid_out_otherwise = ours.row_length != theirs.row_length
    if not (extra or missing) or (is_laid_out_otherwise and ours.checksum == theirs.checksum):
        return "same"
    if not at or (extra and missing):
        return "other"
    if missing:
        return "padded" if len(missing) < run[at].size else "other"
    earlier = {form for step in run[:at] for one in of(step).samples for form in one}
    return "other" if any(map(earlier.isdisjoint, extra)) else "padded"


def unmatched(
    ours: Sequence[Sample], theirs: Sequence[Sample]
) -> tuple[list[Sample], list[Sample]]:
    """Pairs off equal samples, and returns the samples that are left over on each side."""
    our_counts = collections.Counter(ours)
    their_counts = collections.Counter(theirs)
    extra = our_counts - their_counts
    missing = their_counts - our_counts
    # A sample has several forms, with and without padding, and any one of them may match.
    by_form = collections.defaultdict(list)
    for sample in missing:
        for form in sample:
            by_form[form].append(sample)
    for sample in extra:
        for twin in (twin for form in sample for twin in by_form[form]):
            paired = min(extra[sample], missing[twin])
            extra[sample] -= paired
            missing[twin] -= paired
    return list(extra.elements()), list(missing.elements())


def repeats(run: Sequence[Step], reference: Sequence[Step]) -> tuple[int, int] | None:
    """Returns (n, total) if n of the run's first `total` samples are repeats, and n is too many.

    Otherwise it returns None. The reference shows how many different samples there are at least,
    and how often chance repeats one.
    """
    ours, theirs = (
        [sample[0] for step in steps for sample in of(step).samples] for steps in (run, reference)
    )
    if not (ours and theirs) or len(shares(run[0])) <= len(shares(reference[0])):
        return None
    count = min(len(set(theirs)), len(ours))
    own, usual = (count - len(set(some[:count])) for some in (ours, theirs))
    if own > 2 * usual + run[0].size + count / 10:
        return own, count
    # If each rank's epoch has all of the data, the run takes more steps over the same samples.
    has_its_batch = len(of(run[0]).samples) == len(of(reference[0]).samples)
    if has_its_batch and set(ours) == set(theirs) and len(ours) >= 2 * len(theirs):
        return len(ours) - len(set(ours)), len(ours)
    return None


def overlap(run: Sequence[Step]) -> float:
    """Returns the share of a run's samples that repeat another sample of the same step."""
    batches = [[one for seen in step.seen.values() for one in seen.samples] for step in run]
    total = sum(map(len, batches))
    return 1 - sum(len(set(batch)) for batch in batches) / total if total else 0.0
