"""Whether ranks that are still busy only wait for ones that have failed. Pure."""

from collections.abc import Collection, Mapping

from ..protocol.trace import ANY_SOURCE, Status
from .ledger import Ledger


def is_owed(rank: int, failed: Collection[int], ledger: Ledger) -> bool:
    """Whether the rank has made a call that a failed rank would have had to match."""
    return any(
        call.group in ledger.tallies.get(culprit, ())
        and (
            call.peer in (culprit, ANY_SOURCE)
            if call.position is None
            else culprit not in (ledger.issuers(call) or ())
        )
        for issuer, call in ledger.open_calls()
        if issuer == rank
        for culprit in failed
    )


def all_wait_for(
    failed: Collection[int], busy: Mapping[int, Status], ledger: Ledger | None
) -> bool:
    """Directly or through each other. Without a ledger, any member of a group may be awaited."""
    awaited = {rank: _awaited(rank, status, failed, ledger) for rank, status in busy.items()}
    reached = set(failed)
    while held := {rank for rank, peers in awaited.items() if reached.intersection(peers)}:
        reached |= held
        awaited = {rank: peers for rank, peers in awaited.items() if rank not in held}
    return not awaited


def _awaited(
    rank: int, status: Status, failed: Collection[int], ledger: Ledger | None
) -> Collection[int]:
    if status.blocked_in is None:
        return ()
    if not status.peers:
        return failed
    call = status.call
    if ledger is None or call is None or call.group is None or call.position is None:
        return status.peers
    return set(status.peers).difference(ledger.issuers(call) or status.peers)
