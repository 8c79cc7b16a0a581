"""The notes that the traces and well-known error texts add to the report of a failure."""

import functools
from typing import get_args

from ..diagnosis import hints, tables
from ..protocol.orders import When
from .causes import Ended, Raised, Silent
from .decision import Verdict
from .results import Evidence, PhaseResult

_DEPARTURES = {
    "died": "died on purpose",
    "froze": "froze on purpose",
    "exited": "exited with 0",
    "failed": "exited with an error",
}


def notes_on(verdict: Verdict) -> list[str]:
    """Returns the notes for a verdict's report, such as likely causes and the ranks' last calls."""
    result = verdict.result
    evidence = result.evidence
    notes = []
    for cause in verdict.causes:
        if evidence and isinstance(cause, Raised):
            rank, failure = cause.failures[0]
            text = failure.message
        elif evidence and isinstance(cause, (Ended, Silent)):
            # C++ tells why it aborts, or what it waits for, only on stderr.
            rank = cause.results[0].rank
            text = evidence.stderr
            if isinstance(cause, Silent) and result.phase in get_args(When):
                notes.append(evidence.why_unproven)
            # A finding's own report has the last calls.
            if any(evidence.history.last_calls) and not result.finding:
                notes.append(tables.last_calls(evidence.history))
        else:
            continue
        notes += hints.for_text(text, functools.partial(_first_rank, rank, result, evidence))
    notes += (note for report in result.reports for note in report.notes if verdict.causes)
    if verdict.causes and len(result.departed) < result.size:
        gone = sorted(result.departed.items())
        notes += (f"Before that, rank {rank} {_DEPARTURES[how]}." for rank, how in gone)
    return list(dict.fromkeys(notes))


def _first_rank(rank: int, result: PhaseResult, evidence: Evidence) -> str:
    """Returns a sentence on what the first member of the group that `rank` last used was doing."""
    calls = evidence.history.last_calls[rank]
    statuses = evidence.statuses
    group = calls[-1].group if calls else None
    accounts = [(status.groups or {}).get(group) for status in statuses] if group else []
    known = result.of(next((account.members[0] for account in accounts if account), 0))
    if known.stopped or not (known.exited or known.report):
        doing = f"was busy at {tables.source_line(statuses[known.rank].line)}"
    elif known.exited:
        doing = known.exited.describe()
    elif known.report and known.report.failures:
        doing = f"raised {known.report.failures[0].message.splitlines()[0]}"
    else:
        doing = "had finished"
    return f"That is rank {known.rank}, which {doing}."
