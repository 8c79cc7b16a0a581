"""Judges which samples the steps of two runs have seen. Pure."""

import collections
from collections.abc import Sequence
from typing import Literal

from ..protocol.text import alike
from ..tracing.training.seen import Sample, Seen
from .steps import Step

Match = Literal["same", "padded", "other", "unknown"]


def of(step: Step) -> Seen:
    """Gives the global batch. Ranks that were given the same rows count once."""
    return sum(shares(step), Seen())


def shares(step: Step) -> list[Seen]:
    return list({seen.samples: seen for seen in step.seen.values() if seen.samples}.values())


def twins(step: Step) -> list[int]:
    """Gives data-parallel ranks that have got the same losses from the same samples."""
    parts = collections.defaultdict(list)
    for one in step.parameters:
        # Ranks with other pieces of the model, as in tensor parallelism, are meant to share data.
        piece = one.before.coordinate[one.data_dims :] if one.data_dims else one.before.file
        parts[one.rank].append((one.names, piece))
    groups = alike((rank, (seen, *parts[rank])) for rank, seen in step.seen.items() if seen.samples)
    return next((sorted(ranks) for ranks in groups.values() if len(ranks) > 1), [])


def match(run: Sequence[Step], reference: Sequence[Step], at: int) -> Match:
    """Compares one step. It is "padded" if a sampler has evened out the end of an epoch."""
    ours, theirs = of(run[at]), of(reference[at])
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
    """Pairs the samples off, and gives those that are left on each side."""
    extra, missing = collections.Counter(ours), collections.Counter(theirs)
    extra, missing = extra - missing, missing - extra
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
    """Gives how many of how many first samples are repeats, if far more are than should be.

    The reference shows how many different samples there are at least, and how often chance
    repeats one.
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
    # Where each rank's epoch has all of the data, the run goes on for longer over the same.
    has_its_batch = len(of(run[0]).samples) == len(of(reference[0]).samples)
    if has_its_batch and set(ours) == set(theirs) and len(ours) >= 2 * len(theirs):
        return len(ours) - len(set(ours)), len(ours)
    return None


def overlap(run: Sequence[Step]) -> float:
    """Gives the share of all samples that repeat another of the same step."""
    batches = [[one for seen in step.seen.values() for one in seen.samples] for step in run]
    total = sum(map(len, batches))
    return 1 - sum(len(set(batch)) for batch in batches) / total if total else 0.0
