"""Merges several runs into one. This module does no I/O."""

import itertools
from collections.abc import Iterator, Sequence

from .records import BY_SEVERITY, Result, Run, Shard

_MISSING = "missing shard"
_DIFFERING = "the shards differ in their count, backend or selection of tests"


def merge(runs: Sequence[Run]) -> Run:
    """Returns one run that has the tests of all the runs.

    A test that is in several runs keeps its worst result, so that no failure is lost.
    """
    worst: dict[str, Result] = {}
    for test in (test for run in runs for test in run.tests):
        rivals = (worst.get(test.id, test), test)
        worst[test.id] = min(rivals, key=lambda one: BY_SEVERITY.index(one.state))
    repeated = sum(len(run.tests) for run in runs) - len(worst)
    shards = tuple(dict.fromkeys(shard for run in runs for shard in run.shards))
    reasons = (run.stopped_by or "a run did not finish" for run in runs if not run.complete)
    # What an earlier merge said about missing shards is dropped, and worked out again.
    parts = (part for reason in reasons for part in reason.split("; "))
    stopped = [part for part in parts if not part.startswith((_MISSING, _DIFFERING))]
    lacking = "; ".join(dict.fromkeys([*missing_shards(shards), *stopped]))
    notes = [note for run in runs for note in run.notes]
    if repeated:
        notes.append(f"{repeated} result(s) repeat a test of another report. The worst is kept.")
    return Run(
        backends=tuple(dict.fromkeys(name for run in runs for name in run.backends)),
        tests=tuple(worst.values()),
        selected=max(sum(run.selected for run in runs) - repeated, *(run.selected for run in runs)),
        complete=not lacking,
        stopped_by=lacking or None,
        command=runs[0].command,
        started=min(run.started for run in runs),
        seconds=round(sum(run.seconds for run in runs), 1),
        environment=_environment(runs),
        notes=tuple(dict.fromkeys(notes)),
        shards=shards,
        failed_by="; ".join(dict.fromkeys(run.failed_by for run in runs if run.failed_by)) or None,
        selection=tuple(dict.fromkeys(option for run in runs for option in run.selection)),
    )


def missing_shards(shards: Sequence[Shard]) -> Iterator[str]:
    """Yields messages that name the missing shards, and say if the shards do not match."""
    splits: dict[tuple[int, str], set[int]] = {}
    for shard in shards:
        splits.setdefault((shard.count, shard.suite), set()).add(shard.number)
    partial = {split: present for split, present in splits.items() if len(present) < split[0]}
    for (count, _), present in partial.items():
        absent = (f"{number}/{count}" for number in range(1, count + 1) if number not in present)
        named = list(itertools.islice(absent, 20))
        more = count - len(present) - len(named)
        rest = f" and {more} more" if more else ""
        yield f"{_MISSING} {', '.join(named)}{rest}"
    if len(partial) > 1:
        yield _DIFFERING


def _environment(runs: Sequence[Run]) -> dict[str, object]:
    """Returns the runs' environments as one, with the values joined where they differ."""
    seen: dict[str, dict[str, object]] = {}
    for run in runs:
        for name, value in run.environment.items():
            seen.setdefault(name, {})[str(value)] = value
    return {
        name: ", ".join(values) if len(values) > 1 else next(iter(values.values()))
        for name, values in seen.items()
    }
