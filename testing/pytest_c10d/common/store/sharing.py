"""Tests of a store that several users share."""

import time
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
import torch.distributed as dist

from ... import World
from ..blocking import BackgroundCall
from .base import LONG, StoreTests, check_value, three_users
from .team import Team, User, run_threads

_TAKEOVERS = 20


@dataclass
class _Frontier:
    """One user's progress through numbered keys, each of which all the users try to create.

    A call on a key that exists is quicker, so the users that are behind catch up.
    """

    at: int = 1
    """The number of the next key to try."""
    takeovers: int = 0
    """The number of times that this user has got ahead of the others.

    Only at such a time have two users wanted the same new key.
    """
    won: list[int] = field(default_factory=list)
    """The numbers of the keys that this user has created."""

    def advance(self, has_made_it: bool) -> None:
        if has_made_it:
            self.takeovers += self.won[-1:] != [self.at - 1]
            self.won.append(self.at)
        self.at += 1


class SharingTests(StoreTests):
    """Tests in which several users use the store at once."""

    @three_users
    def test_others_see_each_write(self, team: Team) -> None:
        """No user gets an old answer after a write, not even a user who has asked before."""

        def script(user: User) -> None:
            store = user.store
            assert not store.check(["key"])
            for writer in range(3):
                user.meet(f"before {writer}")
                if user.index == writer:
                    store.set("key", str(writer))
                    store.add("counter", 1)
                # A set may return before it is applied; the add that follows it may not.
                user.meet(f"after {writer}")
                assert store.check(["key"])
                assert store.get("key") == str(writer).encode()
                assert store.get("counter") == str(writer + 1).encode()
            if self._has("delete_key"):
                user.meet("before deleting")
                if user.index == 1:
                    store.delete_key("key")
                user.meet("after deleting")
                assert not store.check(["key"])

        team.run(script)

    @three_users
    def test_set_is_delivered_without_a_further_call(self, team: Team) -> None:
        """A `set` reaches the other users even if the writer makes no further call."""

        def script(user: User) -> None:
            if user.index == 0:
                user.store.set("key", "value")
            user.meet("written")
            if user.index != 0:
                assert BackgroundCall("get", lambda: user.store.get("key")).result() == b"value"
            user.meet("read")

        team.run(script)

    @three_users
    def test_set_is_atomic(self, team: Team) -> None:
        """A reader gets one writer's whole value, never a part or a mixture."""

        def script(user: User) -> None:
            if user.index != 0:
                for turn in user.race():
                    user.store.set("key", b"%d:%07d " % (user.index, turn) * 500 * user.index)
                return
            # This user only reads: a write of its own would cover up a torn one. On a loaded
            # machine the writers seldom run, so what counts is how many values it has seen.
            seen: set[bytes] = set()
            for _ in user.race(until=lambda: len(seen) >= 30):
                got = user.store.get("key")
                mark = got[:10] if got[:2] in (b"1:", b"2:") else b"1:0000000 "
                check_value("a value under contention", got, mark * 500 * int(mark[:1]))
                seen.add(mark)
                time.sleep(0.001)

        team.run(script)

    @three_users
    def test_add_is_atomic(self, team: Team) -> None:
        """When users race to `add`, no increment is lost, and no two get the same total."""
        team.run(_race_to_add)

    @three_users
    def test_compare_set_is_atomic(self, team: Team) -> None:
        """Of the users whose `compare_set` expects the same value, exactly one wins."""

        def script(user: User) -> None:
            held = b""
            wins = []
            for turn in user.race():
                step = int(held.partition(b" ")[0] or 0) + 1
                desired = f"{step} by user {user.index} in turn {turn}".encode()
                held = user.store.compare_set("key", held, desired)
                if held == desired:
                    wins.append(step)
            _check_each_once("the winning swaps", user.share("wins", wins))

        team.run(script)

    @three_users
    def test_creating_a_key_is_atomic(self, team: Team) -> None:
        """When users race to create a key, exactly one `compare_set` wins, and no `add` is lost."""

        def script(user: User) -> None:
            swapped = _Frontier()
            counted = _Frontier()
            for _ in user.race(
                until=lambda: min(swapped.takeovers, counted.takeovers) >= _TAKEOVERS
            ):
                mine = f"user {user.index}".encode()
                swapped.advance(user.store.compare_set(f"swap {swapped.at}", "", mine) == mine)
                counted.advance(user.store.add(f"count {counted.at}", 1) == 1)
            _check_each_once("the keys that a swap has made", user.share("swapped", swapped.won))
            _check_each_once("the keys that an add has made", user.share("counted", counted.won))

        team.run(script)

    @three_users
    def test_append_is_atomic(self, team: Team) -> None:
        """Racing calls of `append` lose or split no piece, and keep each user's pieces in order."""
        self._need("append")

        def script(user: User) -> None:
            mine = []
            for turn in user.race():
                mine.append(f"{user.index}:{turn}")
                user.store.append("key", f"{mine[-1]} ")
            # Unlike an append, a read returns only once the store has dealt with it.
            user.store.check(["key"])
            counts = user.share("counts", len(mine))
            pieces = user.store.get("key").decode().split()
            assert len(pieces) == sum(counts)
            assert [piece for piece in pieces if piece.startswith(f"{user.index}:")] == mine

        team.run(script)

    @three_users
    def test_clone(self, world: World, store: Any) -> None:
        """Clones of a store share its data, and each clone can be used by a thread of its own."""
        self._need("clone")

        def script(user: User) -> None:
            assert user.store.get("before") == b"1"
            if user.index == 0:
                waiting = BackgroundCall("get on a clone", lambda: user.store.get("after"))
                waiting.check_blocked("the key is missing")
                BackgroundCall("set on the original", lambda: store.set("after", "2")).result()
                assert waiting.result() == b"2"
            _race_to_add(user)

        if world.rank == 0:
            store.set("before", "1")
            run_threads(script, world, [store.clone() for _ in range(world.size)])
            assert store.check(["counter"])

    @pytest.mark.ranks(2)
    def test_process_group_meets_in_it(self, world: World, store: Any) -> None:
        """`init_process_group` can connect its ranks through the store."""
        self._need("processes")
        world.init_group(store=store, timeout=LONG)
        tensor = torch.tensor([world.rank + 3])
        dist.all_reduce(tensor)
        world.destroy_group()
        assert tensor.tolist() == [7]


def _race_to_add(user: User) -> None:
    totals = user.share("totals", [user.store.add("counter", 1) for _ in user.race()])
    _check_each_once("the totals that add returned", totals)
    assert int(user.store.get("counter")) == sum(map(len, totals))


def _check_each_once(what: str, by_user: list[list[int]]) -> None:
    """Fails the test unless the users' numbers together count up from 1, with each number once."""
    __tracebackhide__ = True
    numbers = sorted(number for theirs in by_user for number in theirs)
    if not numbers:
        pytest.fail(f"{what}: there were none")
    for wanted, got in enumerate(numbers, 1):
        if got != wanted:
            problem = f"{got} came twice" if got < wanted else f"{wanted} never came"
            pytest.fail(f"{what} should count from 1 to {len(numbers)}, but {problem}")
