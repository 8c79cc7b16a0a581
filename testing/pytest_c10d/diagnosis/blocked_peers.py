"""Tells whether the ranks that are still busy only wait for ranks that have failed."""

from collections.abc import Collection, Mapping

from ..protocol.trace import ANY_SOURCE, Status
from .call_log import CallLog


def left_waiting(failed: Collection[int], log: CallLog) -> set[int]:
    """Returns the ranks that have made a call which a failed rank would have had to match."""
    return {
        issuer
        for issuer, call in log.open_calls()
        for culprit in failed
        if call.group in log.group_states.get(culprit, ())
        and (
            call.peer in (culprit, ANY_SOURCE)
            if call.position is None
            else culprit not in log.issuers(call.group, call.position)
        )
    }


def all_wait_for(failed: Collection[int], busy: Mapping[int, Status], log: CallLog | None) -> bool:
    """Tells whether every busy rank waits for a failed rank, directly or through other ranks.

    Without a log, a rank that waits in a collective is taken to wait for any member of the group.
    """
    awaited = {rank: _awaited(rank, status, failed, log) for rank, status in busy.items()}
    reached = set(failed)
    while held := {rank for rank, peers in awaited.items() if reached.intersection(peers)}:
        reached |= held
        awaited = {rank: peers for rank, peers in awaited.items() if rank not in held}
    return not awaited


def _awaited(
    rank: int, status: Status, failed: Collection[int], log: CallLog | None
) -> Collection[int]:
    """Returns the ranks that a busy rank waits for. If they are unknown, it returns `failed`."""
    if status.blocked_in is None:
        return ()
    if not status.peers:
        return failed
    call = status.call
    if log is None or call is None or call.group is None or call.position is None:
        return status.peers
    return set(status.peers).difference(log.issuers(call.group, call.position) or status.peers)
