"""Adds to a verdict what the traces and known error texts can tell."""

import dataclasses
import functools
from typing import get_args

from ..diagnosis import hints, tables
from ..diagnosis.watch import Watch
from ..protocol.orders import When
from ..protocol.reports import PhaseResult
from ..protocol.trace import Status
from .causes import Ended, Raised, Silent
from .decision import Verdict

_DEPARTURES = {"died": "died on purpose", "froze": "froze on purpose", "exited": "exited with 0"}


def annotate(verdict: Verdict, watch: Watch, statuses: list[Status], stderr: str) -> Verdict:
    """`statuses` are from before the ranks were stopped."""
    result, notes = verdict.result, []
    for cause in verdict.causes:
        if isinstance(cause, Raised):
            rank, failure = cause.failures[0]
            text = failure.message
        elif isinstance(cause, (Ended, Silent)):
            # C++ tells why it aborts, or what it waits for, only on stderr.
            rank, text = cause.results[0].rank, stderr
            if isinstance(cause, Silent) and result.phase in get_args(When):
                notes.append(watch.why_unproven(statuses))
            # A finding's own report has them.
            if any(watch.ledger.recent) and not (result.finding and result.finding.detail):
                notes.append(tables.last_calls(watch.ledger))
        else:
            continue
        notes += hints.for_text(text, functools.partial(_first_rank, rank, result, watch, statuses))
    notes += (
        f"Before that, rank {rank} {_DEPARTURES[how]}."
        for rank, how in sorted(result.departed.items())
        if len(result.departed) < result.size
    )
    return dataclasses.replace(verdict, notes=tuple(dict.fromkeys(notes)))


def _first_rank(rank: int, result: PhaseResult, watch: Watch, statuses: list[Status]) -> str:
    """What rank 0 of the group that `rank` last used was doing."""
    calls = watch.ledger.recent[rank]
    group = calls[-1].group if calls else None
    accounts = [(status.groups or {}).get(group) for status in statuses] if group else []
    first = next((account.members[0] for account in accounts if account), 0)
    known = next((one for one in result.ranks if one.rank == first and not one.stopped), None)
    if known and known.exited:
        doing = known.exited.describe()
    elif known and known.report and known.report.failures:
        doing = f"raised {known.report.failures[0].message.splitlines()[0]}"
    elif known and known.report:
        doing = "had finished"
    else:
        doing = f"was busy at {tables.source_line(statuses[first].line)}"
    return f"That is rank {first}, which {doing}."
