"""Adds to a failed phase what the traces and known error texts can tell."""

import dataclasses
import functools

from ..diagnosis import hints, wording
from ..diagnosis.records import Status
from ..diagnosis.watch import Watch
from .explain import describe_exit
from .merge import Ended, Raised, Silent, merge
from .records import PhaseResult


def annotate(result: PhaseResult, watch: Watch, statuses: list[Status], stderr: str) -> PhaseResult:
    """`statuses` are from before the ranks were stopped."""
    notes = list(result.notes)
    for cause in merge(result).causes:
        if isinstance(cause, Raised):
            rank, failure = cause.failures[0]
            text = failure.message
        elif isinstance(cause, (Ended, Silent)):
            # C++ tells why it aborts, or what it waits for, only on stderr.
            rank, text = cause.results[0].rank, stderr
            if any(watch.ledger.recent):
                notes.append(wording.last_calls(watch.ledger))
        else:
            continue
        notes += hints.for_text(text, functools.partial(_first_rank, rank, result, watch, statuses))
    return dataclasses.replace(result, notes=tuple(dict.fromkeys(notes)))


def _first_rank(rank: int, result: PhaseResult, watch: Watch, statuses: list[Status]) -> str:
    """What rank 0 of the group that `rank` last used was doing."""
    calls = watch.ledger.recent[rank]
    group = calls[-1].group if calls else None
    accounts = [(status.groups or {}).get(group) for status in statuses] if group else []
    first = next((account.members[0] for account in accounts if account), 0)
    known = next((one for one in result.ranks if one.rank == first and not one.stopped), None)
    if known and known.exited:
        doing = describe_exit(known.exited)
    elif known and known.report and known.report.failures:
        doing = f"raised {known.report.failures[0].message.splitlines()[0]}"
    elif known and known.report:
        doing = "had finished"
    else:
        doing = f"was busy at {wording.source_line(statuses[first].site)}"
    return f"That is rank {first}, which {doing}."
