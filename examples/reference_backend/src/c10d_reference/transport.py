"""Carries messages between the ranks of one group, through the group's store."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from .wire import Message, decode, encode

T = TypeVar("T")

# A TCPStore drops the connection of a client that sets a value over 8 MiB.
_PIECE_BYTES = 4 * 2**20
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.005


class Transport:
    """One rank's means to exchange messages with its peers. It breaks for good if a wait fails."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        # torch may give a new group the store prefix of one that was destroyed.
        generation = store.add(f"joined/{rank}", 1)
        self._store: Any = dist.PrefixStore(str(generation), store)
        self._rank = rank
        self._size = size
        self._round = 0
        self._receiving = threading.Lock()
        self._patience = math.inf
        self._broken: str | None = None

    def exchange(self, message: Message, timeout: timedelta) -> list[Message]:
        """Gives every rank this message, and returns all the ranks' messages in rank order.

        Only one call may run at a time.
        """
        self._round += 1
        keys = [f"round/{self._round}/{rank}" for rank in range(self._size)]
        self._put(keys[self._rank], message)
        for rank, key in enumerate(keys):
            self._poll(functools.partial(self._has, key), [rank], message.call, timeout)
        messages = [self._get(key) for key in keys]
        readers = f"round/{self._round}/readers"
        if self._store.add(readers, 1) == self._size:
            self._store.delete_key(readers)
            # Rank 0's key is deleted last, because `leave` waits for that key to go.
            for key in reversed(keys):
                self._delete(key)
        return messages

    def send(self, message: Message, peer: int, tag: int, timeout: timedelta) -> None:
        """Sends a message, and returns once the peer has taken it.

        Only one call may run at a time for each peer and tag.
        """
        key = f"mail/{self._rank}/{peer}/{tag}"
        self._put(key, message)
        self._poll(lambda: not self._has(key), [peer], f"send with tag {tag}", timeout)

    def receive(self, peers: Sequence[int], tag: int, timeout: timedelta) -> tuple[int, Message]:
        """Takes the next message with this tag from any of the peers.

        Returns the sender's rank and the message.
        """

        def take() -> tuple[int, Message] | None:
            with self._receiving:
                for peer in peers:
                    if self._has(key := f"mail/{peer}/{self._rank}/{tag}"):
                        message = self._get(key)
                        self._delete(key)
                        return peer, message
            return None

        return self._poll(take, peers, f"recv with tag {tag}", timeout)

    def hurry(self, seconds: float) -> None:
        """Limits every wait for a peer to `seconds` from now on, whatever the call's timeout."""
        self._patience = seconds

    def leave(self) -> None:
        """Tells the peers not to wait for this rank, and lets go of the store."""
        # The rank that serves the store may have gone first.
        with contextlib.suppress(RuntimeError):
            self._store.set(f"left/{self._rank}", "")
            # Rank 0 usually serves the store, so it stays until all have read the last collective.
            if self._rank == 0 and not self._broken:
                last, peers = f"round/{self._round}/0", range(self._size)
                self._poll(lambda: not self._has(last), peers, "shutdown", timedelta.max)
        self._broken = "it was destroyed"
        # The store holds a socket or a file, and a destroyed group may stay referenced.
        self._store = None

    def _poll(
        self, attempt: Callable[[], T | None], peers: Sequence[int], call: str, timeout: timedelta
    ) -> T:
        """Calls `attempt` until it returns a true value, and returns that value.

        If all the `peers` have left or the time runs out, the group breaks and the call raises.
        """
        # Store.wait would not do: it cannot be interrupted, it keeps other threads off a TCPStore,
        # and on a FileStore it looks only every 10 ms.
        start = time.monotonic()
        while True:
            waited = time.monotonic() - start
            pause = min(max(waited / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            # This is checked before the attempt, because a peer may do its part and then leave.
            left = pause == _LONGEST_PAUSE and self._store.check([f"left/{p}" for p in peers])
            if result := attempt():
                return result
            if left or waited >= min(timeout.total_seconds(), self._patience):
                who = "rank " + " or ".join(map(str, peers))
                why = f"{who} has left" if left else f"timed out after {waited:.1f} s on {who}"
                self._broken = self._broken or f"{call}: {why}"
            self._check_intact()
            time.sleep(pause)

    def _check_intact(self) -> None:
        if self._broken:
            raise dist.DistBackendError(f"the group is broken: {self._broken}")

    def _has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def _put(self, key: str, message: Message) -> None:
        """Stores a message in pieces.

        `key` itself is set last. It holds the number of further pieces, and then the first piece.
        """
        self._check_intact()
        data = encode(message)
        first, *rest = (data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))
        for index, piece in enumerate(rest):
            self._store.set(f"{key}/{index}", piece)
        self._store.set(key, b"%d %b" % (len(rest), first))

    def _get(self, key: str) -> Message:
        count, _, first = self._store.get(key).partition(b" ")
        rest = (self._store.get(f"{key}/{index}") for index in range(int(count)))
        return decode(b"".join([first, *rest]))

    def _delete(self, key: str) -> None:
        index = 0
        while self._has(f"{key}/{index}"):
            self._store.delete_key(f"{key}/{index}")
            index += 1
        self._store.delete_key(key)
