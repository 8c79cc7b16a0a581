"""Pairs sends with receives, for the deadlock watch and for NCCL's rules."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from ..protocol.trace import ANY_SOURCE, TracedCall


class Transfer(NamedTuple):
    """One rank's send or receive."""

    rank: int
    call: TracedCall

    @property
    def route(self) -> tuple[int | None, int | None]:
        """The ranks of the sender and the receiver."""
        ends = (self.rank, self.call.peer)
        return ends if self.call.op == "send" else ends[::-1]


class Pairing:
    """Pairs sends with receives, as their records arrive.

    On each channel, the nth send from one rank to another meets the nth receive. The caller says
    what a channel is: a group and a tag on gloo, or a communicator on NCCL.
    """

    def __init__(self) -> None:
        self._open: dict[object, dict[int | None, collections.deque[Transfer]]] = {}
        """The unpaired transfers, by channel, receiver and whether they send, and then by sender.
        """
        self.open_count = 0

    def __iter__(self) -> Iterator[Transfer]:
        """Iterates over the transfers that have not met their other half."""
        return (one for senders in self._open.values() for some in senders.values() for one in some)

    def add(self, new: Transfer, channel: object) -> tuple[Transfer, Transfer] | None:
        """Adds a transfer.

        Returns the send and the receive if that completes a pair, or else None.
        """
        sender, receiver = new.route
        is_send = new.call.op == "send"
        facing = self._open.get((channel, receiver, not is_send), {})
        senders = [one for one in (sender, ANY_SOURCE) if one in facing]
        if sender == ANY_SOURCE and facing:
            senders = [next(iter(facing))]
        self.open_count += -1 if senders else 1
        if not senders:
            own = self._open.setdefault((channel, receiver, is_send), {})
            own.setdefault(sender, collections.deque()).append(new)
            return None
        first = min(senders, key=lambda one: facing[one][0].call.serial)
        old = facing[first].popleft()
        if not facing[first]:
            del facing[first]
        if not facing:
            del self._open[channel, receiver, not is_send]
        return (new, old) if is_send else (old, new)
