"""Says what kept a deadlock from being proven, once a test has run to its deadline."""

from collections.abc import Iterator, Sequence

from ..protocol.text import alike, name_ranks
from ..protocol.trace import Status
from . import tables
from .call_log import CallLog

_MOST_LINES = 10


def explain(statuses: Sequence[Status], log: CallLog) -> str:
    """Returns a text that lists, by rank, the reasons why no deadlock could be proven."""
    reasons = [(rank, why) for rank, status in enumerate(statuses) for why in _of_rank(status)]
    reasons += (
        (rank, f"its {call.title} at {tables.place(call.line)} has a timeout of its own")
        for rank, call in log.open_calls()
        if call.timeout
    )
    lines = [f"  {name_ranks(ranks)}: {reason}" for reason, ranks in alike(reasons).items()]
    otherwise = "  every rank waits, but for calls that the trace shows to be matched or under way"
    return "\n".join(["No deadlock could be proven:", *(lines[:_MOST_LINES] or [otherwise])])


def _of_rank(status: Status) -> Iterator[str]:
    for name, line in status.threads:
        at = f" at {tables.place(line)}" if line[0] else ""
        yield f"its thread {name!r}{at} might yet make the missing call"
    where = tables.place(status.line)
    call = status.call
    if status.blocked_in == "store":
        yield f"it waits in a store at {where}, and any process may set the key"
    elif status.blocked_in == "device":
        yield f"it is running, or waits for its device, at {where}"
    elif call and status.is_issuing and call.group:
        yield f"the backend has not yet taken its {call.title} at {where}, and may be connecting"
    elif call and call.group is None:
        yield f"it waits in {call.title} at {where}, on a group whose calls cannot be counted"
    elif call and status.gives_up_in is not None and status.gives_up_in < 0:
        yield f"its {call.title} at {where} should have timed out by itself"
    elif status.blocked_in is None and not status.has_finished:
        yield f"it was still running, at {where}"
    elif status.state == "inside_torch":
        yield f"it is inside torch at {where}, where it may be computing"
